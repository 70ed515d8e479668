//! As much of the core API as the tools need: drivers, devices, contexts, events and command lists.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::api::{call, list, output, saturated, text};
use super::error::gave;
use super::handle::{Handle, raw_handles};
use super::{Api, Result};
use crate::*;

/// A driver that the loader found.
#[derive(Clone)]
pub struct Driver {
    handle: Arc<Handle<ze_driver_handle_t>>,
}

/// A device or a sub-device.
#[derive(Clone)]
pub struct Device {
    handle: Arc<Handle<ze_device_handle_t>>,
}

/// A context, in which metric groups are activated and modules are built.
#[derive(Clone)]
pub struct Context {
    handle: Arc<Handle<ze_context_handle_t>>,
    /// The devices that have an [`Activation`](super::Activation).
    pub(super) active: Arc<Mutex<HashSet<ze_device_handle_t>>>,
}

/// An event, by which a streamer, a tracer or a query says that it has data.
#[derive(Clone)]
pub struct Event {
    handle: Arc<Handle<ze_event_handle_t>>,
}

/// A command list, which takes markers and queries. One thread at a time may append to it.
pub struct CommandList {
    handle: Arc<Handle<ze_command_list_handle_t>>,
    _not_sync: PhantomData<std::cell::Cell<()>>,
}

raw_handles! {
    Driver: ze_driver_handle_t,
    Device: ze_device_handle_t,
    Context: ze_context_handle_t,
    Event: ze_event_handle_t,
    CommandList: ze_command_list_handle_t,
}

impl Api {
    /// Initialises Level Zero, which reads `ZET_ENABLE_METRICS` and its like the first time.
    pub fn drivers(&self) -> Result<Vec<Driver>> {
        call!(self, zeInit(0))?;
        let drivers = list(Default::default(), |count, drivers| {
            call!(self, zeDriverGet(count, drivers))
        })?;
        Ok(drivers
            .into_iter()
            .map(|raw| Driver {
                handle: Handle::borrowed(self, raw, ()),
            })
            .collect())
    }
}

impl Driver {
    /// # Safety
    /// `raw` must be a driver of `api`'s.
    pub unsafe fn from_raw(api: &Api, raw: ze_driver_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
        }
    }

    /// Returns the driver's root devices.
    pub fn devices(&self) -> Result<Vec<Device>> {
        Device::list(self.api(), |count, devices| {
            call!(self.api(), zeDeviceGet(self.raw(), count, devices))
        })
    }

    /// Makes a context for all its devices.
    pub fn context(&self) -> Result<Context> {
        let api = self.api();
        let stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC;
        let descriptor = ze_context_desc_t {
            stype,
            ..Default::default()
        };
        let raw = output(Default::default(), |raw| {
            call!(api, zeContextCreate(self.raw(), &descriptor, raw))
        })?;
        let handle = Handle::owned(api, raw, (), |api, raw| call!(api, zeContextDestroy(raw)));
        Ok(Context {
            handle,
            active: Arc::default(),
        })
    }
}

impl Device {
    /// # Safety
    /// `raw` must be a device of `api`'s.
    pub unsafe fn from_raw(api: &Api, raw: ze_device_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
        }
    }

    fn list(
        api: &Api,
        get: impl Fn(*mut u32, *mut ze_device_handle_t) -> Result<()>,
    ) -> Result<Vec<Self>> {
        let devices = list(Default::default(), get)?.into_iter();
        Ok(devices
            .map(|raw| Self {
                handle: Handle::borrowed(api, raw, ()),
            })
            .collect())
    }

    /// Returns the device's tiles. A device of one tile has none.
    pub fn sub_devices(&self) -> Result<Vec<Self>> {
        Self::list(self.api(), |count, tiles| {
            call!(self.api(), zeDeviceGetSubDevices(self.raw(), count, tiles))
        })
    }

    /// Returns the device's properties, with `timerResolution` in hertz.
    pub fn properties(&self) -> Result<ze_device_properties_t> {
        let blank = ze_device_properties_t {
            stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2,
            ..Default::default()
        };
        output(blank, |properties| {
            call!(self.api(), zeDeviceGetProperties(self.raw(), properties))
        })
    }

    /// The product's name.
    pub fn name(&self) -> Result<String> {
        Ok(text(&self.properties()?.name))
    }

    /// Returns the size of all the device's own memory.
    pub fn memory_bytes(&self) -> Result<u64> {
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES;
        let memories = list(
            ze_device_memory_properties_t {
                stype,
                ..Default::default()
            },
            |count, to| {
                call!(
                    self.api(),
                    zeDeviceGetMemoryProperties(self.raw(), count, to)
                )
            },
        )?;
        Ok(memories.iter().map(|memory| memory.totalSize).sum())
    }

    /// Returns the ordinal of the device's first engine that can run kernels.
    fn compute_ordinal(&self) -> Result<u32> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
        let groups = list(
            ze_command_queue_group_properties_t {
                stype,
                ..Default::default()
            },
            |count, groups| {
                call!(
                    self.api(),
                    zeDeviceGetCommandQueueGroupProperties(self.raw(), count, groups)
                )
            },
        )?;
        let found = groups
            .iter()
            .position(|group| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0);
        Ok(found.unwrap_or(0) as u32)
    }
}

impl Context {
    /// # Safety
    /// `raw` must be a context of `api`'s, and outlive this and all that is made from it.
    pub unsafe fn from_raw(api: &Api, raw: ze_context_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
            active: Arc::default(),
        }
    }

    /// Makes events that the host can see, in one pool.
    pub fn events(&self, count: u32) -> Result<Vec<Event>> {
        let api = self.api();
        let stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC;
        let descriptor = ze_event_pool_desc_t {
            stype,
            pNext: null(),
            flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
            count,
        };
        let pool = output(Default::default(), |pool| {
            call!(
                api,
                zeEventPoolCreate(self.raw(), &descriptor, 0, null_mut(), pool)
            )
        })?;
        let pool = Handle::owned(api, pool, self.clone(), |api, raw| {
            call!(api, zeEventPoolDestroy(raw))
        });
        let event = |index| {
            let stype = ZE_STRUCTURE_TYPE_EVENT_DESC;
            let signal = ZE_EVENT_SCOPE_FLAG_HOST;
            let descriptor = ze_event_desc_t {
                stype,
                index,
                signal,
                ..Default::default()
            };
            let raw = output(Default::default(), |raw| {
                call!(api, zeEventCreate(pool.raw, &descriptor, raw))
            })?;
            Ok(Event {
                handle: Handle::owned(api, raw, pool.clone(), |api, raw| {
                    call!(api, zeEventDestroy(raw))
                }),
            })
        };
        (0..count).map(event).collect()
    }

    /// Makes an immediate list whose commands have run by the time that their append returns.
    pub fn synchronous_list(&self, device: &Device) -> Result<CommandList> {
        let descriptor = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: device.compute_ordinal()?,
            mode: ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS,
            ..Default::default()
        };
        let api = self.api();
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zeCommandListCreateImmediate(self.raw(), device.raw(), &descriptor, raw)
            )
        })?;
        let handle = Handle::owned(api, raw, self.clone(), |api, raw| {
            call!(api, zeCommandListDestroy(raw))
        });
        Ok(CommandList {
            handle,
            _not_sync: PhantomData,
        })
    }
}

impl Event {
    /// # Safety
    /// `raw` must be an event of `api`'s, and outlive this and all that it is given to.
    pub unsafe fn from_raw(api: &Api, raw: ze_event_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
        }
    }

    /// Waits for up to `timeout`, and returns whether the event was signalled.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let timeout = saturated(timeout.as_nanos());
        Ok(!gave(
            ZE_RESULT_NOT_READY,
            call!(self.api(), zeEventHostSynchronize(self.raw(), timeout)),
        )?)
    }

    /// Whether it is signalled now.
    pub fn is_signalled(&self) -> Result<bool> {
        Ok(!gave(
            ZE_RESULT_NOT_READY,
            call!(self.api(), zeEventQueryStatus(self.raw())),
        )?)
    }

    /// Takes the signal back.
    pub fn reset(&self) -> Result<()> {
        call!(self.api(), zeEventHostReset(self.raw()))
    }

    pub(super) fn raw_or_null(event: Option<&Self>) -> ze_event_handle_t {
        event.map_or(ze_event_handle_t::NULL, Self::raw)
    }
}

impl CommandList {
    /// # Safety
    /// `raw` must be a list of `api`'s that outlives this, and no other thread may append to it
    /// meanwhile. The streamers, queries and events that are appended must live until the device is
    /// done with the list.
    pub unsafe fn from_raw(api: &Api, raw: ze_command_list_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
            _not_sync: PhantomData,
        }
    }
}
