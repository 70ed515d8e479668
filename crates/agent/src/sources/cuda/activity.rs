//! Reads CUPTI's activity records. Their layouts grow with each version, but only at the end: every
//! offset here is the same from CUDA 12.0 to 13.5.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{
    Correlation, DeviceOp, KernelShape, Memory, Record, Site, SiteId, SiteKind, Text, TimeUnit,
    Work,
};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::correlations::{self, IDS};
use super::cupti::{COPY_KIND, DEVICE_KIND, FILL_KIND, KERNEL_KIND, OVERHEAD_KIND, PEER_COPY_KIND};
use super::edges;
use super::metrics::counted_ops;
use crate::core::guard::lock;
use crate::core::{life_cycle, recorder};
use crate::hook::libraries;

/// The size of the part of a record that is copied. No field that is read lies beyond it.
pub const PREFIX_BYTES: usize = 160;
/// CUPTI sets this in the kind of a record that it has yet to complete.
const INCOMPLETE: u32 = 1 << 31;
/// `CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL`, which CUDA 12.4 added together with the record's
/// details.
const COMMAND_BUFFER_FULL: u32 = 6 << 16;
/// The offsets of the fields that are read, from the start of a record.
mod offset {
    // Every kind of op.
    pub const START: usize = 16;
    pub const END: usize = 24;

    // A kernel.
    /// The count of registers is the upper half of the `u32` here.
    pub const REGISTERS: usize = 4;
    pub const GRID: usize = 52;
    pub const BLOCK: usize = 64;
    pub const STATIC_SHARED_BYTES: usize = 76;
    pub const DYNAMIC_SHARED_BYTES: usize = 80;
    pub const KERNEL_NAME: usize = 104;

    // A copy, and a fill for `BYTES`.
    pub const COPY_KIND: usize = 4;
    pub const SOURCE_KIND: usize = 5;
    pub const DESTINATION_KIND: usize = 6;
    pub const BYTES: usize = 8;

    // An overhead.
    pub const OVERHEAD_CAUSE: usize = 4;
    pub const OVERHEAD_THREAD: usize = 16;
    pub const OVERHEAD_START: usize = 24;
    pub const OVERHEAD_END: usize = 32;
    pub const OVERHEAD_CORRELATION: usize = 40;
    pub const OVERHEAD_DETAILS: usize = 48;

    // A device.
    pub const DEVICE_ID: usize = 112;
    pub const DEVICE_NAME: usize = 136;
}

/// The offsets of the fields that every op has, but each kind in a different place.
struct OpOffsets {
    device: usize,
    stream: usize,
    correlation: usize,
    graph_node: usize,
}

/// A copy of the start of one record.
#[derive(Clone, Copy)]
pub struct Activity(pub [u8; PREFIX_BYTES]);

impl Activity {
    fn u32_at(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|index| self.0[offset + index]))
    }

    fn u64_at(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(std::array::from_fn(|index| self.0[offset + index]))
    }

    /// Returns the kind of record, which is 0 where nothing has been written.
    pub fn kind(&self) -> u32 {
        self.u32_at(0) & !INCOMPLETE
    }

    fn is_op(&self) -> bool {
        matches!(
            self.kind(),
            KERNEL_KIND | COPY_KIND | PEER_COPY_KIND | FILL_KIND
        )
    }

    fn start(&self) -> u64 {
        self.u64_at(offset::START)
    }

    fn end(&self) -> u64 {
        self.u64_at(offset::END)
    }

    pub fn is_complete(&self) -> bool {
        self.u32_at(0) & INCOMPLETE == 0 && (!self.is_op() || self.start() != 0 && self.end() != 0)
    }

    fn is_full_queue(&self) -> bool {
        self.kind() == OVERHEAD_KIND && self.u32_at(offset::OVERHEAD_CAUSE) == COMMAND_BUFFER_FULL
    }

    /// Records the wait, and frees its details, which CUPTI leaves to its client.
    ///
    /// # Safety
    /// The record must be CUPTI's of a full queue, and this must be the only call for it.
    unsafe fn take_full_queue(&self) {
        let [start, end] = [offset::OVERHEAD_START, offset::OVERHEAD_END].map(|at| self.u64_at(at));
        let launch = Some(self.u32_at(offset::OVERHEAD_CORRELATION)).filter(|id| *id != 0);
        let is_hidden = launch.is_some_and(|id| correlations::is_hidden(IDS.widen(id)));
        if 0 < start && start <= end && !is_hidden {
            let thread = self.u32_at(offset::OVERHEAD_THREAD);
            edges::record_full_queue(thread, Ticks(start), Ticks(end));
        }
        // SAFETY: the field is null or from `malloc`, and nothing else frees it.
        unsafe { libc::free(self.u64_at(offset::OVERHEAD_DETAILS) as *mut _) };
    }

    /// Returns the correlation id, if this is a kernel with no times.
    pub fn untimed_kernel(&self) -> Option<u32> {
        (self.kind() == KERNEL_KIND && self.end() == 0)
            .then(|| self.u32_at(self.op_offsets().correlation))
    }

    /// Gives the record these times, and marks it as complete.
    pub fn set_times(&mut self, ticks: Range<u64>) {
        let kind = self.kind();
        self.0[..4].copy_from_slice(&kind.to_ne_bytes());
        self.0[offset::START..][..8].copy_from_slice(&ticks.start.to_ne_bytes());
        self.0[offset::END..][..8].copy_from_slice(&ticks.end.to_ne_bytes());
    }

    /// # Safety
    /// The record must come from CUPTI, which keeps the string at `offset` alive.
    unsafe fn text_at(&self, offset: usize) -> &CStr {
        // SAFETY: the field is null, or a C string that CUPTI keeps alive.
        unsafe {
            (self.u64_at(offset) as *const c_char)
                .as_ref()
                .map_or(c"(unnamed)", |text| CStr::from_ptr(text))
        }
    }

    fn op_offsets(&self) -> OpOffsets {
        match self.kind() {
            KERNEL_KIND => OpOffsets {
                device: 40,
                stream: 48,
                correlation: 92,
                graph_node: 144,
            },
            PEER_COPY_KIND => OpOffsets {
                device: 32,
                stream: 40,
                correlation: 60,
                graph_node: 72,
            },
            _ => OpOffsets {
                device: 32,
                stream: 40,
                correlation: 44,
                graph_node: 64,
            },
        }
    }

    /// Returns the device and the stream, if this is an op.
    pub fn queue(&self) -> Option<(u32, u32)> {
        let OpOffsets { device, stream, .. } = self.op_offsets();
        self.is_op()
            .then(|| (self.u32_at(device), self.u32_at(stream)))
    }

    fn correlation(&self) -> Option<Correlation> {
        let id = self.u32_at(self.op_offsets().correlation);
        (self.is_op() && id != 0).then(|| IDS.widen(id))
    }

    /// # Safety
    /// The record must come from CUPTI.
    unsafe fn op(&self) -> Option<DeviceOp> {
        let (device, stream) = self.queue()?;
        Some(DeviceOp {
            device,
            stream: stream.into(),
            start: Ticks(self.start()),
            ticks: self.end().saturating_sub(self.start()),
            correlation: self.correlation(),
            graph_node: Some(self.u64_at(self.op_offsets().graph_node)).filter(|node| *node != 0),
            // SAFETY: the record comes from CUPTI.
            work: unsafe { self.work() }?,
        })
    }

    /// Records that this op has not finished, which is what a hung job shows.
    ///
    /// # Safety
    /// The record must come from CUPTI.
    pub unsafe fn record_as_pending(&self) {
        if !self.correlation().is_some_and(correlations::is_hidden) {
            // SAFETY: the record comes from CUPTI.
            unsafe { self.op() }
                .map(Record::PendingOp)
                .map(recorder::write_shared_record);
        }
    }

    /// # Safety
    /// The record must come from CUPTI, and be of an op.
    unsafe fn work(&self) -> Option<Work> {
        let triple = |offset: usize| [0, 4, 8].map(|step| self.u32_at(offset + step));
        let bytes = self.u64_at(offset::BYTES);
        Some(match self.kind() {
            KERNEL_KIND => Work::Kernel {
                // SAFETY: CUPTI keeps a kernel's name alive.
                name: kernel_site(unsafe { self.text_at(offset::KERNEL_NAME) })?,
                shape: KernelShape {
                    grid: triple(offset::GRID),
                    block: triple(offset::BLOCK),
                    registers: self.u32_at(offset::REGISTERS) >> 16,
                    shared_bytes: self
                        .u32_at(offset::STATIC_SHARED_BYTES)
                        .wrapping_add(self.u32_at(offset::DYNAMIC_SHARED_BYTES)),
                },
            },
            FILL_KIND => Work::Fill { bytes },
            PEER_COPY_KIND => Work::Copy {
                bytes,
                from: Memory::Device,
                to: Memory::Peer,
            },
            _ => {
                let (from, to) = ends_of_copy(
                    self.0[offset::COPY_KIND],
                    self.0[offset::SOURCE_KIND],
                    self.0[offset::DESTINATION_KIND],
                );
                Work::Copy { bytes, from, to }
            }
        })
    }
}

/// Returns the memory that a copy reads and the memory that it writes.
///
/// `kind` is a `CUpti_ActivityMemcpyKind`, which says host or device. Each end's
/// `CUpti_ActivityMemoryKind` says whether the host's memory was pinned. A CUDA array counts as
/// device memory.
fn ends_of_copy(kind: u8, source: u8, destination: u8) -> (Memory, Memory) {
    let host = |memory| match memory {
        1 => Memory::Pageable,
        2 => Memory::Pinned,
        _ => Memory::Host,
    };
    match kind {
        1 | 3 => (host(source), Memory::Device),
        2 | 4 => (Memory::Device, host(destination)),
        5..=8 => (Memory::Device, Memory::Device),
        9 => (host(source), host(destination)),
        10 => (Memory::Device, Memory::Peer),
        _ => (Memory::Unknown, Memory::Unknown),
    }
}

/// Writes the records to the run, in order of time.
///
/// # Safety
/// The records must come from CUPTI.
pub unsafe fn record(mut activities: Vec<Activity>) {
    activities.retain_mut(counted_ops::complete);
    activities.sort_by_key(Activity::start);
    let mut untimed = 0;
    let mut reversed = 0;
    for activity in activities {
        if activity.kind() == DEVICE_KIND {
            // SAFETY: CUPTI keeps a device's name alive.
            let name = Text(unsafe { activity.text_at(offset::DEVICE_NAME) }.to_bytes());
            recorder::write_shared_record(Record::DeviceName {
                device: activity.u32_at(offset::DEVICE_ID),
                label: Text::default(),
                name,
            });
        }
        if activity.is_full_queue() && activity.is_complete() {
            // SAFETY: the record comes from CUPTI, and each is taken from its buffer once.
            unsafe { activity.take_full_queue() };
        }
        let correlation = activity.correlation();
        if !activity.is_op() || correlation.is_some_and(correlations::is_hidden) {
            continue;
        }
        if !activity.is_complete() || activity.end() < activity.start() {
            *(if activity.is_complete() {
                &mut reversed
            } else {
                &mut untimed
            }) += 1;
            // It is counted here, and so not again as a launch with no op.
            correlation
                .map(Record::LaunchVoid)
                .map(recorder::write_shared_record);
        // SAFETY: the record comes from CUPTI.
        } else if let Some(op) = unsafe { activity.op() } {
            recorder::write_shared_record(Record::DeviceOp {
                op,
                unit: TimeUnit::Ticks,
            });
        }
    }
    recorder::count_loss(
        LossCode::DeviceOpsMissing,
        "device ops had not finished when CUDA recording ended, or CUPTI lacked device memory to time them",
        untimed,
    );
    recorder::count_loss(
        LossCode::DeviceOpsMissing,
        "device ops ended before they started, and were dropped",
        reversed,
    );
}

/// Returns the site for a kernel's name.
///
/// The C++ runtime's demangler is used if the program has it, so that names read exactly as in
/// NVIDIA's and PyTorch's tools. What stays mangled is demangled by the reader.
pub fn kernel_site(symbol: &CStr) -> Option<SiteId> {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // SAFETY: the signature is the C++ ABI's.
    static DEMANGLE: LazyLock<Option<Demangle>> =
        LazyLock::new(|| unsafe { libraries::loaded("libstdc++.so")?.symbol(c"__cxa_demangle") });
    static SITES: LazyLock<Mutex<FxHashMap<Box<CStr>, SiteId>>> = LazyLock::new(Mutex::default);
    const MAX_REMEMBERED: usize = 4096;

    let mut sites = lock(&SITES);
    if let Some(site) = sites.get(symbol) {
        return Some(*site);
    }
    // Only a mangled name may go to the demangler, which would read a name such as `f` as a type.
    let keeps_symbols =
        life_cycle::session().is_some_and(|session| session.settings.options.symbols);
    let demangle = DEMANGLE.filter(|_| symbol.to_bytes().starts_with(b"_Z") && !keeps_symbols);
    // SAFETY: the result is null, or a C string that is the caller's to free.
    let site = unsafe {
        let null = std::ptr::null_mut();
        let readable = demangle.map_or(null, |demangle| {
            demangle(symbol.as_ptr(), null, null.cast(), null.cast())
        });
        let name = if readable.is_null() {
            symbol
        } else {
            CStr::from_ptr(readable)
        };
        let site = recorder::define(Site::named(SiteKind::Kernel, name.to_bytes()));
        libc::free(readable.cast());
        site?
    };
    if sites.len() == MAX_REMEMBERED {
        sites.clear();
    }
    sites.insert(symbol.into(), site);
    Some(site)
}
