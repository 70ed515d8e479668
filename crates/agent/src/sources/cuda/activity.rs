//! Reads CUPTI's activity records. Their layouts grow with each version, but only at the end: every offset
//! here is the same from CUDA 12.0 to 13.5.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{
    Correlation, DeviceOp, KernelShape, Memory, Record, Site, SiteId, SiteKind, Text, Work,
};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::correlations::{self, IDS};
use super::cupti::{COPY_KIND, DEVICE_KIND, FILL_KIND, KERNEL_KIND, PEER_COPY_KIND};
use super::metrics::counted_ops;
use crate::core::guard::lock;
use crate::core::{life_cycle, recorder};
use crate::hook::libraries;

/// No field that is read lies beyond this.
pub const PREFIX_BYTES: usize = 160;
/// CUPTI sets this in the kind of a record that it has yet to complete.
const INCOMPLETE: u32 = 1 << 31;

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

    /// 0 where nothing has been written.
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
        self.u64_at(16)
    }

    fn end(&self) -> u64 {
        self.u64_at(24)
    }

    pub fn is_complete(&self) -> bool {
        self.u32_at(0) & INCOMPLETE == 0 && (!self.is_op() || self.start() != 0 && self.end() != 0)
    }

    /// Its correlation id, if it is a kernel with no times.
    pub fn untimed_kernel(&self) -> Option<u32> {
        (self.kind() == KERNEL_KIND && self.end() == 0)
            .then(|| self.u32_at(self.common_offsets()[2]))
    }

    pub fn set_times(&mut self, ticks: Range<u64>) {
        let kind = self.kind();
        self.0[..4].copy_from_slice(&kind.to_ne_bytes());
        self.0[16..32].copy_from_slice(
            [ticks.start, ticks.end]
                .map(u64::to_ne_bytes)
                .as_flattened(),
        );
    }

    /// # Safety
    /// The record must come from CUPTI, which keeps the string at `offset` alive.
    unsafe fn text_at(&self, offset: usize) -> &CStr {
        // SAFETY: the caller's promise.
        unsafe {
            (self.u64_at(offset) as *const c_char)
                .as_ref()
                .map_or(c"(unnamed)", |text| CStr::from_ptr(text))
        }
    }

    /// The offsets of the device, stream, correlation and graph node.
    fn common_offsets(&self) -> [usize; 4] {
        match self.kind() {
            KERNEL_KIND => [40, 48, 92, 144],
            PEER_COPY_KIND => [32, 40, 60, 72],
            _ => [32, 40, 44, 64],
        }
    }

    /// Its device and stream, if it is an op.
    pub fn queue(&self) -> Option<(u32, u32)> {
        let [device, stream, ..] = self.common_offsets();
        self.is_op()
            .then(|| (self.u32_at(device), self.u32_at(stream)))
    }

    fn correlation(&self) -> Option<Correlation> {
        let id = self.u32_at(self.common_offsets()[2]);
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
            graph_node: Some(self.u64_at(self.common_offsets()[3])).filter(|node| *node != 0),
            // SAFETY: the caller's promise.
            work: unsafe { self.work() }?,
        })
    }

    /// # Safety
    /// As for [`Self::op`].
    pub unsafe fn record_as_pending(&self) {
        if !self.correlation().is_some_and(correlations::is_hidden) {
            // SAFETY: the caller's promise.
            unsafe { self.op() }
                .map(Record::PendingOp)
                .map(recorder::write_shared_record);
        }
    }

    unsafe fn work(&self) -> Option<Work> {
        let triple = |offset: usize| [0, 4, 8].map(|step| self.u32_at(offset + step));
        let bytes = self.u64_at(8);
        Some(match self.kind() {
            KERNEL_KIND => Work::Kernel {
                // SAFETY: the caller's promise.
                name: kernel_site(unsafe { self.text_at(104) })?,
                shape: KernelShape {
                    grid: triple(52),
                    block: triple(64),
                    registers: self.u32_at(4) >> 16,
                    shared_bytes: self.u32_at(76).wrapping_add(self.u32_at(80)),
                },
            },
            FILL_KIND => Work::Fill { bytes },
            PEER_COPY_KIND => Work::Copy {
                bytes,
                from: Memory::Device,
                to: Memory::Peer,
            },
            _ => {
                let (from, to) = ends_of_copy(self.0[4], self.0[5], self.0[6]);
                Work::Copy { bytes, from, to }
            }
        })
    }
}

/// The copy's kind says host or device; each end's memory kind says whether the host's was pinned.
fn ends_of_copy(kind: u8, source: u8, destination: u8) -> (Memory, Memory) {
    let host = |memory| {
        if memory == 1 {
            Memory::Pageable
        } else {
            Memory::Pinned
        }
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
/// They must come from CUPTI.
pub unsafe fn record(mut activities: Vec<Activity>) {
    activities.retain_mut(counted_ops::complete);
    activities.sort_by_key(Activity::start);
    let (mut untimed, mut reversed) = (0, 0);
    for activity in activities {
        if activity.kind() == DEVICE_KIND {
            // SAFETY: the caller's promise.
            let name = Text(unsafe { activity.text_at(136) }.to_bytes());
            recorder::write_shared_record(Record::DeviceName {
                device: activity.u32_at(112),
                name,
            });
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
        // SAFETY: the caller's promise.
        } else if let Some(op) = unsafe { activity.op() } {
            recorder::write_shared_record(Record::DeviceOp(op));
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

/// The C++ runtime's demangler is used if the program has it, so that names read exactly as in NVIDIA's and
/// PyTorch's tools. What stays mangled is demangled by the reader.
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
    // A name such as `f` would be read as a type.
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
