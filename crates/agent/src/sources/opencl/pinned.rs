//! Which of the host's memory is pinned. An OpenCL program gets such memory by mapping a buffer
//! that it made with `CL_MEM_ALLOC_HOST_PTR`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use lanescope_format::record::Memory;

use super::cl;
use super::runtime::{Handle, info};
use crate::core::guard::lock;
use crate::core::recorder::PerProcess;
use crate::sources::shared::api::ops::MAX_PENDING;

const MEM_FLAGS: u32 = 0x1101;
const MEM_ALLOC_HOST_PTR: u64 = 1 << 4;

/// The end of each such mapping, by its start.
static MAPPINGS: PerProcess<Mutex<BTreeMap<usize, usize>>> = PerProcess::new();

pub fn note_map(buffer: Handle, start: *const c_void, bytes: usize) {
    let flags = || {
        info::<u64>(|size, room, out| cl!(clGetMemObjectInfo(buffer, MEM_FLAGS, size, room, out)))
    };
    if !start.is_null() && flags().is_some_and(|flags| flags & MEM_ALLOC_HOST_PTR != 0) {
        let mut mappings = lock(MAPPINGS.get());
        if mappings.len() < MAX_PENDING {
            mappings.insert(start.addr(), start.addr().saturating_add(bytes));
        }
    }
}

pub fn note_unmap(start: *const c_void) {
    MAPPINGS
        .existing()
        .map(|mappings| lock(mappings).remove(&start.addr()));
}

/// Tells whether the host memory at this address is pinned.
pub fn kind_of(host: *const c_void) -> Memory {
    let mapping_end = MAPPINGS.existing().and_then(|mappings| {
        lock(mappings)
            .range(..=host.addr())
            .next_back()
            .map(|(_, end)| *end)
    });
    if mapping_end.is_some_and(|end| host.addr() < end) {
        Memory::Pinned
    } else {
        Memory::Pageable
    }
}
