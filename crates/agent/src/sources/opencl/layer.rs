//! What the ICD loader calls in a layer.

use std::ffi::c_void;

use super::loaders::{self, Loader};
use super::pending;
use super::runtime::{self, INVALID_VALUE, SUCCESS};
use crate::core::guard;

const LAYER_API_VERSION: u32 = 0x4240;
const LAYER_NAME: u32 = 0x4241;

/// Answers the loader's questions about the layer.
///
/// # Safety
/// `room` must be null or have `size` bytes, and `size_out` must be null or writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(
    name: u32,
    size: usize,
    room: *mut c_void,
    size_out: *mut usize,
) -> i32 {
    // SAFETY: the loader passes the places for an answer.
    unsafe {
        match name {
            LAYER_API_VERSION => runtime::answer(&[100_u32], size, room, size_out),
            LAYER_NAME => runtime::answer(b"lanescope\0", size, room, size_out),
            _ => INVALID_VALUE,
        }
    }
}

/// Gives the loader a copy of the dispatch table `below`, with the agent's wrappers in it.
///
/// # Safety
/// Unless they are null, `below` must have `len` entries, and the other two pointers must be
/// writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(
    len: u32,
    below: *const usize,
    len_out: *mut u32,
    table_out: *mut *const usize,
) -> i32 {
    if below.is_null() || len_out.is_null() || table_out.is_null() {
        return INVALID_VALUE;
    }
    // SAFETY: the loader passes its table, and two places to write.
    unsafe {
        let table = std::slice::from_raw_parts(below, len as usize)
            .to_vec()
            .leak();
        guard::run(None, || wrap(table));
        *len_out = len;
        *table_out = table.as_ptr();
    }
    SUCCESS
}

/// The newer form of [`clInitLayer`]. Newer loaders skip a layer that lacks this or
/// [`clDeinitLayer`].
///
/// # Safety
/// The first four arguments must be valid for [`clInitLayer`].
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayerWithProperties(
    len: u32,
    below: *const usize,
    len_out: *mut u32,
    table_out: *mut *const usize,
    _properties: *const u64,
) -> i32 {
    // SAFETY: the loader's own call, passed on.
    unsafe { clInitLayer(len, below, len_out, table_out) }
}

#[unsafe(no_mangle)]
extern "C" fn clDeinitLayer() -> i32 {
    guard::run((), pending::finish);
    SUCCESS
}

fn wrap(table: &mut [usize]) -> Option<()> {
    let loader = Loader::adopt(table[0] as *const c_void)?;
    runtime::each_slot(&mut |slot, name, function, wrapper| {
        if let Some(entry) = table.get_mut(slot) {
            *entry = loader.stand_in(name, function, *entry, wrapper);
        }
    });
    loaders::keep_loader_loaded();
    Some(())
}
