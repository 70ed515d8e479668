//! Debug sessions: a process's events on a device, and its threads' memory and registers.

use std::fmt;
use std::ops::Range;
use std::ptr::null;
use std::sync::Arc;
use std::time::Duration;

use super::api::{call, list, output, saturated};
use super::error::gave;
use super::handle::{Handle, raw_handles};
use super::{Device, Error, Result};
use crate::*;

/// A debugger's hold on one process and one device. Dropping it detaches.
pub struct DebugSession {
    handle: Arc<Handle<zet_debug_session_handle_t>>,
    device: Device,
}

raw_handles!(DebugSession: zet_debug_session_handle_t);

/// A hardware thread. A part that is `u32::MAX` stands for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Thread {
    pub slice: u32,
    pub subslice: u32,
    pub eu: u32,
    pub thread: u32,
}

/// What an event says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Happening {
    /// The driver ended the session, for this `ZET_DEBUG_DETACH_REASON_`.
    Detached(zet_debug_detach_reason_t),
    /// The process made its first queue on the device.
    ProcessEntry,
    /// The process destroyed its last queue on the device.
    ProcessExit,
    /// A module was put on the device.
    ModuleLoad {
        /// Where its ELF file is, in [`MemorySpace::Elf`].
        elf: Range<u64>,
        /// Where its code is.
        load: u64,
    },
    /// A module is about to be taken off the device.
    ModuleUnload {
        /// Where its ELF file was loaded, in [`MemorySpace::Elf`].
        elf: Range<u64>,
        /// Where its code was loaded.
        load: u64,
    },
    /// An exception or an interrupt stopped the thread. It stays so until it is resumed.
    ThreadStopped(Thread),
    /// An interrupt found the thread idle.
    ThreadUnavailable(Thread),
    /// An access that the device could not make.
    PageFault {
        /// The address that was accessed.
        address: u64,
        /// The bits of `address` that are known.
        mask: u64,
        /// A `ZET_DEBUG_PAGE_FAULT_REASON_`.
        reason: zet_debug_page_fault_reason_t,
    },
    /// An event of this type, which is newer than these bindings.
    Other(zet_debug_event_type_t),
}

/// An event. If the process waits for it to be acknowledged, dropping it does that.
pub struct DebugEvent<'a> {
    session: &'a DebugSession,
    raw: zet_debug_event_t,
    is_owed: bool,
}

/// Where an address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum MemorySpace {
    /// The process's memory, as the device sees it.
    Default = ZET_DEBUG_MEMORY_SPACE_TYPE_DEFAULT,
    /// The shared local memory of one stopped thread's group.
    SharedLocal = ZET_DEBUG_MEMORY_SPACE_TYPE_SLM,
    /// The files of loaded modules.
    Elf = ZET_DEBUG_MEMORY_SPACE_TYPE_ELF,
    /// The state of one stopped thread's barriers.
    Barrier = ZET_DEBUG_MEMORY_SPACE_TYPE_BARRIER,
}

/// Registers of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterSet {
    /// The vendor's number for it.
    pub kind: u32,
    /// The vendor's version of its layout.
    pub version: u32,
    /// Whether it can be read.
    pub is_readable: bool,
    /// Whether it can be written.
    pub is_writable: bool,
    /// Flags whose meaning is the vendor's own.
    pub device_flags: u32,
    /// How many registers it has.
    pub count: u32,
    /// The width of each register.
    pub bits: u32,
    /// The room that each register takes in a buffer.
    pub bytes: u32,
}

impl Thread {
    /// Every thread of the device.
    pub const ALL: Self = Self {
        slice: u32::MAX,
        subslice: u32::MAX,
        eu: u32::MAX,
        thread: u32::MAX,
    };

    fn raw(self) -> ze_device_thread_t {
        ze_device_thread_t {
            slice: self.slice,
            subslice: self.subslice,
            eu: self.eu,
            thread: self.thread,
        }
    }

    fn from_raw(
        ze_device_thread_t {
            slice,
            subslice,
            eu,
            thread,
        }: ze_device_thread_t,
    ) -> Self {
        Self {
            slice,
            subslice,
            eu,
            thread,
        }
    }
}

/// A thread is shown as `slice.subslice.eu.thread`, with `*` for all.
impl fmt::Display for Thread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let part = |part: u32| {
            if part == u32::MAX {
                "*".into()
            } else {
                part.to_string()
            }
        };
        out.write_str(
            &[self.slice, self.subslice, self.eu, self.thread]
                .map(part)
                .join("."),
        )
    }
}

fn register_sets(
    get: impl Fn(*mut u32, *mut zet_debug_regset_properties_t) -> Result<()>,
) -> Result<Vec<RegisterSet>> {
    let stype = ZET_STRUCTURE_TYPE_DEBUG_REGSET_PROPERTIES;
    let set = |raw: zet_debug_regset_properties_t| RegisterSet {
        kind: raw.type_,
        version: raw.version,
        is_readable: raw.generalFlags & ZET_DEBUG_REGSET_FLAG_READABLE != 0,
        is_writable: raw.generalFlags & ZET_DEBUG_REGSET_FLAG_WRITEABLE != 0,
        device_flags: raw.deviceFlags,
        count: raw.count,
        bits: raw.bitSize,
        bytes: raw.byteSize,
    };
    Ok(list(
        zet_debug_regset_properties_t {
            stype,
            ..Default::default()
        },
        get,
    )?
    .into_iter()
    .map(set)
    .collect())
}

impl Device {
    /// Whether a debugger can attach.
    pub fn can_attach(&self) -> Result<bool> {
        let stype = ZET_STRUCTURE_TYPE_DEVICE_DEBUG_PROPERTIES;
        let blank = zet_device_debug_properties_t {
            stype,
            ..Default::default()
        };
        let properties = output(blank, |to| {
            call!(self.api(), zetDeviceGetDebugProperties(self.raw(), to))
        })?;
        Ok(properties.flags & ZET_DEVICE_DEBUG_PROPERTY_FLAG_ATTACH != 0)
    }

    /// The registers that its threads may have.
    pub fn register_sets(&self) -> Result<Vec<RegisterSet>> {
        register_sets(|count, to| {
            call!(
                self.api(),
                zetDebugGetRegisterSetProperties(self.raw(), count, to)
            )
        })
    }

    /// Attaches to a process, which must have started with `ZET_ENABLE_PROGRAM_DEBUGGING=1`.
    pub fn attach(&self, pid: u32) -> Result<DebugSession> {
        let api = self.api();
        let config = zet_debug_config_t { pid };
        let raw = output(Default::default(), |raw| {
            call!(api, zetDebugAttach(self.raw(), &config, raw))
        })?;
        let handle = Handle::owned(api, raw, (), |api, raw| call!(api, zetDebugDetach(raw)));
        Ok(DebugSession {
            handle,
            device: self.clone(),
        })
    }
}

impl DebugSession {
    /// The next event, or `None` if none came within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<DebugEvent<'_>>> {
        let mut raw = zet_debug_event_t::default();
        let timeout = saturated(timeout.as_millis());
        let is_late = gave(
            ZE_RESULT_NOT_READY,
            call!(self.api(), zetDebugReadEvent(self.raw(), timeout, &mut raw)),
        )?;
        let is_owed = raw.flags & ZET_DEBUG_EVENT_FLAG_NEED_ACK != 0;
        Ok((!is_late).then(|| DebugEvent {
            session: self,
            raw,
            is_owed,
        }))
    }

    /// Asks threads to stop. The answer is an event: stopped, or unavailable.
    pub fn interrupt(&self, thread: Thread) -> Result<()> {
        call!(self.api(), zetDebugInterrupt(self.raw(), thread.raw()))
    }

    /// Lets stopped threads go on.
    pub fn resume(&self, thread: Thread) -> Result<()> {
        call!(self.api(), zetDebugResume(self.raw(), thread.raw()))
    }

    /// Reads as a stopped thread would, or with [`Thread::ALL`] what all threads share.
    pub fn read_memory(
        &self,
        thread: Thread,
        space: MemorySpace,
        address: u64,
        into: &mut [u8],
    ) -> Result<()> {
        let place = space.at(address);
        let to = into.as_mut_ptr().cast();
        call!(
            self.api(),
            zetDebugReadMemory(self.raw(), thread.raw(), &place, into.len(), to)
        )
    }

    /// Writes as a stopped thread would.
    ///
    /// # Safety
    /// If the session is attached to this very process, the memory must be free to change.
    pub unsafe fn write_memory(
        &self,
        thread: Thread,
        space: MemorySpace,
        address: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let place = space.at(address);
        let from = bytes.as_ptr().cast();
        call!(
            self.api(),
            zetDebugWriteMemory(self.raw(), thread.raw(), &place, bytes.len(), from)
        )
    }

    /// The registers of a stopped thread, which may be fewer than the device's.
    pub fn register_sets(&self, thread: Thread) -> Result<Vec<RegisterSet>> {
        register_sets(|count, to| {
            call!(
                self.api(),
                zetDebugGetThreadRegisterSetProperties(self.raw(), thread.raw(), count, to)
            )
        })
    }

    fn register_bytes(&self, kind: u32) -> Result<usize> {
        let set = self
            .device
            .register_sets()?
            .into_iter()
            .find(|set| set.kind == kind && set.bytes > 0);
        set.map(|set| set.bytes as usize)
            .ok_or(Error::Invalid("the device has no such register set"))
    }

    /// Reads some of a stopped thread's registers of one [`RegisterSet::kind`].
    pub fn read_registers(
        &self,
        thread: Thread,
        kind: u32,
        registers: Range<u32>,
    ) -> Result<Vec<u8>> {
        let mut values = vec![0_u8; self.register_bytes(kind)? * registers.len()];
        let count = registers.len() as u32;
        let to = values.as_mut_ptr().cast();
        call!(
            self.api(),
            zetDebugReadRegisters(self.raw(), thread.raw(), kind, registers.start, count, to)
        )?;
        Ok(values)
    }

    /// Writes whole registers of a stopped thread, from the one numbered `first`.
    pub fn write_registers(
        &self,
        thread: Thread,
        kind: u32,
        first: u32,
        values: &[u8],
    ) -> Result<()> {
        let size = self.register_bytes(kind)?;
        let mut values = values.to_vec();
        if !values.len().is_multiple_of(size) {
            return Err(Error::Invalid("registers are written whole"));
        }
        let count = (values.len() / size) as u32;
        let from = values.as_mut_ptr().cast();
        call!(
            self.api(),
            zetDebugWriteRegisters(self.raw(), thread.raw(), kind, first, count, from)
        )
    }
}

impl MemorySpace {
    fn at(self, address: u64) -> zet_debug_memory_space_desc_t {
        let stype = ZET_STRUCTURE_TYPE_DEBUG_MEMORY_SPACE_DESC;
        zet_debug_memory_space_desc_t {
            stype,
            pNext: null(),
            type_: self as u32,
            address,
        }
    }
}

impl DebugEvent<'_> {
    /// Returns what the event says.
    pub fn happening(&self) -> Happening {
        let info = self.raw.info;
        // SAFETY: it began as zeros, and every member is made of integers.
        let (detached, module, thread, fault) =
            unsafe { (info.detached, info.module, info.thread, info.page_fault) };
        let elf = module.moduleBegin..module.moduleEnd;
        let load = module.load;
        let thread = Thread::from_raw(thread.thread);
        match self.raw.type_ {
            ZET_DEBUG_EVENT_TYPE_DETACHED => Happening::Detached(detached.reason),
            ZET_DEBUG_EVENT_TYPE_PROCESS_ENTRY => Happening::ProcessEntry,
            ZET_DEBUG_EVENT_TYPE_PROCESS_EXIT => Happening::ProcessExit,
            ZET_DEBUG_EVENT_TYPE_MODULE_LOAD => Happening::ModuleLoad { elf, load },
            ZET_DEBUG_EVENT_TYPE_MODULE_UNLOAD => Happening::ModuleUnload { elf, load },
            ZET_DEBUG_EVENT_TYPE_THREAD_STOPPED => Happening::ThreadStopped(thread),
            ZET_DEBUG_EVENT_TYPE_THREAD_UNAVAILABLE => Happening::ThreadUnavailable(thread),
            ZET_DEBUG_EVENT_TYPE_PAGE_FAULT => Happening::PageFault {
                address: fault.address,
                mask: fault.mask,
                reason: fault.reason,
            },
            other => Happening::Other(other),
        }
    }

    /// Whether the process waits for [`Self::acknowledge`].
    pub fn needs_acknowledging(&self) -> bool {
        self.is_owed
    }

    /// Lets the process go on, if it waits for that.
    pub fn acknowledge(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_owed) {
            return Ok(());
        }
        call!(
            self.session.api(),
            zetDebugAcknowledgeEvent(self.session.raw(), &self.raw)
        )
    }
}

impl Drop for DebugEvent<'_> {
    fn drop(&mut self) {
        let _ = self.acknowledge();
    }
}
