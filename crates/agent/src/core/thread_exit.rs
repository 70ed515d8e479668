//! Runs one handler as a thread ends, on the threads that have asked for it.

use std::ffi::c_void;
use std::sync::OnceLock;

static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// Sets the handler. Only the first call counts.
pub fn set_handler(handler: unsafe extern "C" fn(*mut c_void)) {
    let mut key = 0;
    // SAFETY: `key` is writable, and the destructor has the right type.
    if unsafe { libc::pthread_key_create(&mut key, Some(handler)) } == 0 {
        let _ = KEY.set(key);
    }
}

/// Has the handler run when the calling thread ends. A request from within the handler has it run
/// again, in the C library's next round of destructors.
pub fn request_notice() {
    if let Some(key) = KEY.get() {
        // SAFETY: the key is ours. Any value but null has its destructor called.
        unsafe { libc::pthread_setspecific(*key, std::ptr::dangling::<u8>().cast()) };
    }
}
