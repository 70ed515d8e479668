//! From 3.12, `os.fork` warns if the process has other threads, and it counts them in
//! `/proc/self/stat`. The agent's threads are safe to fork over, so the interpreter is shown that
//! file without them.

use std::ffi::{CStr, c_char, c_void};

use super::api::Api;
use crate::core::{guard, recorder};
use crate::hook::libraries;
use crate::sources::shared::ticks;

/// The index of the number of threads, among the fields that follow the process's name.
const THREAD_COUNT_FIELD: usize = 17;

/// Redirects the interpreter's own calls of `fopen`.
pub fn hide_agent_thread(api: &Api) {
    for name in [c"fopen64", c"fopen"] {
        // SAFETY: `open` has the signature of both.
        unsafe {
            libraries::redirect_import(api.is_initialized as *const c_void, name, open as *const ())
        };
    }
}

/// Opens a file as `fopen` does, but serves `/proc/self/stat` from an edited copy.
///
/// # Safety
/// `path` and `mode` must be C strings.
unsafe extern "C" fn open(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the interpreter's own arguments. A stream made with no buffer owns one, and frees it
    // on close.
    unsafe {
        if CStr::from_ptr(path) == c"/proc/self/stat"
            && let Some(stat) = guard::run(None, stat_without_agent_thread)
            && let stream = libc::fmemopen(std::ptr::null_mut(), stat.len() + 1, c"w+".as_ptr())
            && !stream.is_null()
        {
            libc::fwrite(stat.as_ptr().cast(), 1, stat.len(), stream);
            libc::rewind(stream);
            return stream;
        }
        libc::fopen64(path, mode)
    }
}

fn stat_without_agent_thread() -> Option<String> {
    let own = u32::from(recorder::current()?.has_thread()) + u32::from(ticks::has_thread());
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let (name, rest) = stat.rsplit_once(") ")?;
    let mut fields: Vec<_> = rest.split(' ').collect();
    let threads = fields
        .get(THREAD_COUNT_FIELD)?
        .parse::<u32>()
        .ok()?
        .checked_sub(own)?
        .to_string();
    fields[THREAD_COUNT_FIELD] = &threads;
    Some(format!("{name}) {}", fields.join(" ")))
}
