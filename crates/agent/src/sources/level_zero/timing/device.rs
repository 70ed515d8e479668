//! Devices and sub-devices: their labels, their clocks, and what their engines can do.

use std::cell::{OnceCell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

use lanescope_format::time::Nanos;
use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use crate::sources::level_zero::clock::{DeviceClock, sample_clock};
use crate::sources::level_zero::driver::ze;
use crate::sources::level_zero::tools::Target;
use crate::sources::shared::api::ops;

/// A resolution below this is nanoseconds per tick, from a driver that ignores the newer structure
/// type.
const MIN_HERTZ: u64 = 100_000;

pub struct Device {
    pub handle: ze_device_handle_t,
    /// The device that this is a tile of, or else the device itself.
    pub root: ze_device_handle_t,
    label: String,
    pub tiles: Vec<Rc<Device>>,
    number: OnceCell<u32>,
    /// The device's clock, or `None` if the driver cannot read it.
    clock: OnceCell<Option<RefCell<DeviceClock>>>,
    /// When the last op of each recent stream ended.
    stream_ends_ns: RefCell<FxHashMap<u64, i64>>,
}

#[derive(Default)]
pub struct Devices {
    all: FxHashMap<ze_device_handle_t, Rc<Device>>,
    roots: Vec<Rc<Device>>,
}

/// Gets a list by Level Zero's idiom of one call for the count and one for the items.
pub fn list_of<T: Clone>(blank: T, get: impl Fn(*mut u32, *mut T) -> ze_result_t) -> Vec<T> {
    let mut count = 0;
    let mut items = vec![
        blank;
        if get(&mut count, null_mut()) == ZE_RESULT_SUCCESS {
            count as usize
        } else {
            0
        }
    ];
    let is_filled = !items.is_empty() && get(&mut count, items.as_mut_ptr()) == ZE_RESULT_SUCCESS;
    items.truncate(if is_filled { count as usize } else { 0 });
    items
}

impl Devices {
    /// Returns a device, which is added if it is new. Devices are numbered in the order in which
    /// the program meets them.
    pub fn get(&mut self, handle: ze_device_handle_t) -> Rc<Device> {
        self.all.get(&handle).cloned().unwrap_or_else(|| {
            let root = self.add(handle, format!("ze:{}", self.roots.len()), handle);
            self.roots.push_mut(root).clone()
        })
    }

    fn add(
        &mut self,
        handle: ze_device_handle_t,
        label: String,
        root: ze_device_handle_t,
    ) -> Rc<Device> {
        let list = || {
            list_of(Default::default(), |count, tiles| {
                ze!(zeDeviceGetSubDevices(handle, count, tiles))
            })
        };
        let tiles = (handle == root)
            .then(list)
            .into_iter()
            .flatten()
            .enumerate();
        let tiles = tiles
            .map(|(index, tile)| self.add(tile, format!("{label}.{index}"), root))
            .collect();
        let device = Rc::new(Device {
            handle,
            root,
            label,
            tiles,
            number: OnceCell::new(),
            clock: OnceCell::new(),
            stream_ends_ns: RefCell::default(),
        });
        self.all.insert(handle, device.clone());
        device
    }

    pub fn may_have_a_clock(&self) -> bool {
        self.roots.is_empty() || self.roots.iter().any(|device| device.has_clock())
    }
}

impl Device {
    fn properties(&self) -> ze_device_properties_t {
        let read = |stype| {
            let mut properties = ze_device_properties_t {
                stype,
                ..Default::default()
            };
            (ze!(zeDeviceGetProperties(self.handle, &mut properties)) == ZE_RESULT_SUCCESS)
                .then_some(properties)
        };
        read(ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2)
            .or_else(|| read(ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES))
            .unwrap_or_default()
    }

    /// Returns the device's number in the run, and defines it there the first time.
    pub fn number(&self) -> u32 {
        let name = || self.properties().name.map(|byte| byte as u8);
        *self
            .number
            .get_or_init(|| ops::define_device(&self.label, ops::until_nul(&name())))
    }

    pub fn target(&self) -> Target {
        Target {
            handle: self.handle,
            root: self.root,
            number: self.number(),
            label: self.label.clone(),
        }
    }

    /// Takes note of an op's times, and returns whether it could have begun a whole wrap of the
    /// counter earlier. Its stamps would be the same if it had.
    pub fn may_have_wrapped(
        &self,
        stream: u64,
        submit_ns: i64,
        [start_ns, end_ns]: [i64; 2],
    ) -> bool {
        const MAX_STREAMS: usize = 4096;
        let mut ends_ns = self.stream_ends_ns.borrow_mut();
        if ends_ns.len() == MAX_STREAMS {
            ends_ns.clear();
        }
        let free_ns = ends_ns
            .insert(stream, end_ns)
            .unwrap_or(submit_ns)
            .max(submit_ns);
        // An op that began at once has waited for exactly one wrap, so the clocks' error needs some
        // room.
        self.clock()
            .is_some_and(|clock| (start_ns - free_ns) as f64 > 0.99 * clock.borrow().wrap_ns())
    }

    fn sample(&self) -> Option<(u64, i64)> {
        sample_clock(|| {
            let mut host = 0;
            let mut reading = 0;
            let status = ze!(zeDeviceGetGlobalTimestamps(
                self.handle,
                &mut host,
                &mut reading
            ));
            (status == ZE_RESULT_SUCCESS).then_some((host, reading))
        })
    }

    fn clock(&self) -> Option<&RefCell<DeviceClock>> {
        let start = || {
            let properties = self.properties();
            let hertz = match properties.timerResolution {
                0 => return None,
                ns_per_tick @ ..MIN_HERTZ => 1e9 / ns_per_tick as f64,
                hertz => hertz as f64,
            };
            let (reading, ns) = self.sample()?;
            let global_bits = properties.timestampValidBits;
            let kernel_bits = properties.kernelTimestampValidBits;
            Some(RefCell::new(DeviceClock::new(
                hertz,
                global_bits,
                kernel_bits,
                reading,
                ns,
            )))
        };
        self.clock.get_or_init(start).as_ref()
    }

    pub fn has_clock(&self) -> bool {
        self.clock().is_some()
    }

    /// Converts stamps by [`DeviceClock::place`], after sampling the clock if that is due.
    pub fn place(&self, stamps: [u64; 2], is_plausible: impl Fn(i64) -> bool) -> Option<[i64; 2]> {
        let mut clock = self.clock()?.borrow_mut();
        let now_ns = Nanos::now().0;
        if clock.needs_sample(now_ns)
            && let Some((reading, ns)) = self.sample()
        {
            clock.add_sample(reading, ns);
        }
        clock.place(stamps, now_ns, is_plausible)
    }

    /// Whether a group of queues can run kernels. A copy engine cannot, and so cannot run the one
    /// that queries timestamps.
    pub fn can_compute(&self, ordinal: u32) -> bool {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
        let groups = list_of(
            ze_command_queue_group_properties_t {
                stype,
                ..Default::default()
            },
            |count, groups| {
                ze!(zeDeviceGetCommandQueueGroupProperties(
                    self.handle,
                    count,
                    groups
                ))
            },
        );
        groups
            .get(ordinal as usize)
            .is_some_and(|group| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0)
    }
}
