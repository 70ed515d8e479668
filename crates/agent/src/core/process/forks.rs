//! Holds forks back while the agent has the loader's lock for long. A child would find it locked
//! for ever.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(1);
/// [`hold`] waits for a fork only this many times, since the fork's other handlers may want a lock
/// that the waiting thread has.
const MAX_PAUSES: usize = 200;

static FORKS: AtomicUsize = AtomicUsize::new(0);
static HOLDERS: AtomicUsize = AtomicUsize::new(0);

/// Forks wait for as long as one of these exists.
pub struct Hold(());

impl Drop for Hold {
    fn drop(&mut self) {
        HOLDERS.fetch_sub(1, SeqCst);
    }
}

/// Installs the fork handlers. This must come before the first [`try_hold`], on a thread of the
/// program's.
pub fn watch() {
    static ONCE: Once = Once::new();
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while HOLDERS.load(SeqCst) > 0 {
            std::thread::sleep(PAUSE);
        }
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS.store(0, SeqCst);
        HOLDERS.store(0, SeqCst);
    }
    ONCE.call_once(|| {
        // SAFETY: the handlers have the right type, and the agent is never unloaded.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
    });
}

fn take() -> Hold {
    HOLDERS.fetch_add(1, SeqCst);
    Hold(())
}

/// Returns `None` while a fork is under way.
pub fn try_hold() -> Option<Hold> {
    Some(take()).filter(|_| FORKS.load(SeqCst) == 0)
}

/// Waits a little for forks that are under way, and then holds new ones back.
pub fn hold() -> Hold {
    watch();
    let attempt = |_| try_hold().ok_or_else(|| std::thread::sleep(PAUSE)).ok();
    (0..MAX_PAUSES).find_map(attempt).unwrap_or_else(take)
}
