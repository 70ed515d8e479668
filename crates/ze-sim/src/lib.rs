//! A simulated Level Zero driver, which the real loader takes through `ZE_ENABLE_ALT_DRIVERS`.
//! `docs/simulator.md` lists its settings.
//!
//! Each queue is a thread that really copies and fills. Kernels compute nothing, but take time.
//! Times are worked out, not measured: a command starts once its queue is free and its events are
//! signalled, and takes effect when the real clock has passed its end. So the log of true times is
//! exact, however busy the host is.

mod api_tracer;
mod clock;
mod code;
mod commands;
mod debug;
mod device;
mod engine;
mod event;
mod forks;
mod graph;
mod list;
mod memory;
mod metrics;
mod module;
mod objects;
mod settings;
mod tables;
mod work;

use lanescope_level_zero::*;

type Result<T = ()> = std::result::Result<T, ze_result_t>;

/// Implements functions of the API, each with a body that gives a [`Result`]. Their types come from
/// the bindings.
macro_rules! implement {
    ($($name:ident($($parameter:pat),*) $body:block)*) => {
        pub fn register() {
            $($crate::tables::$name::implement(|$($parameter),*| $body);)*
        }
    };
}
use implement;

fn require(condition: bool, error: ze_result_t) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Returns what a caller's pointer leads to. As in any driver, only null is caught.
fn at<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the API makes the caller vouch for its pointers, for the length of the call.
    unsafe { pointer.as_ref() }.ok_or(ZE_RESULT_ERROR_INVALID_NULL_POINTER)
}

fn out<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the API makes the caller vouch for its outputs, which nothing else uses during the
    // call.
    unsafe { pointer.as_mut() }.ok_or(ZE_RESULT_ERROR_INVALID_NULL_POINTER)
}

fn text<'a>(pointer: *const std::ffi::c_char) -> Result<&'a std::ffi::CStr> {
    // SAFETY: the pointer is not null, and the API makes the caller vouch that it is a C string.
    at(pointer).map(|_| unsafe { std::ffi::CStr::from_ptr(pointer) })
}

fn array<'a, T>(pointer: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        Ok(&[])
    } else {
        // SAFETY: the pointer is not null, and the API makes the caller vouch for `len` items.
        at(pointer).map(|_| unsafe { std::slice::from_raw_parts(pointer, len) })
    }
}

/// Gives a list in Level Zero's way: one call for the count, and one for the items.
fn enumerate<T>(
    count: *mut u32,
    items: *mut T,
    available: usize,
    fill: impl Fn(usize, &mut T),
) -> Result {
    let count = out(count)?;
    let is_question = *count == 0 || items.is_null();
    *count = if is_question {
        available as u32
    } else {
        (*count).min(available as u32)
    };
    (0..*count as usize)
        .filter(|_| !is_question)
        .try_for_each(|index| out(items.wrapping_add(index)).map(|item| fill(index, item)))
}

/// Gives bytes in Level Zero's way: one call for the size, and one for the content.
fn give_bytes(size: *mut usize, room: *mut u8, bytes: &[u8]) -> Result {
    let size = out(size)?;
    let is_question = *size == 0 || room.is_null();
    *size = if is_question {
        bytes.len()
    } else {
        bytes.len().min(*size)
    };
    if !is_question {
        // SAFETY: the API makes the caller vouch for as much room as it gave in `size`.
        unsafe { room.copy_from(bytes.as_ptr(), *size) };
    }
    Ok(())
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
