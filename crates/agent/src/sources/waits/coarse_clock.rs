//! Tells, at the cost of one load, whether the kernel's timer has ticked.
//!
//! Even `clock_gettime` of the coarse clock, twice, adds 5% to a small system call. But all that it
//! does is to read a page that the kernel shares with every process. The page's layout varies, so
//! the word is found by searching for the value that the call gives.

use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use rustix::fs::{self, Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

use crate::core::peek::{PAGE_BYTES, kernel_can_read};

static NEVER_CHANGES: u64 = 0;
static WORD: AtomicPtr<u64> = AtomicPtr::new((&raw const NEVER_CHANGES).cast_mut());

/// Returns a number that changes every few milliseconds, if the clock [`is_found`].
#[inline(always)]
pub fn read() -> u64 {
    // SAFETY: the word is a static, or lies in a page that is never unmapped.
    unsafe { WORD.load(Relaxed).read_volatile() }
}

pub fn is_found() -> bool {
    WORD.load(Relaxed).cast_const() != &raw const NEVER_CHANGES
}

/// Searches for the clock, the first time that it is called.
#[cold]
pub fn find() {
    static HAS_SEARCHED: AtomicBool = AtomicBool::new(false);
    if !HAS_SEARCHED.swap(true, Relaxed)
        && let Some(word) = shared_page().and_then(search)
    {
        WORD.store(word.cast_mut(), Relaxed);
    }
}

/// Returns the address of the first page of `[vvar]`.
fn shared_page() -> Option<usize> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = fs::open("/proc/self/maps", flags, Mode::empty()).ok()?;
    let mut maps = Vec::new();
    loop {
        maps.reserve(PAGE_BYTES);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut maps)).ok()? == 0 {
            break;
        }
    }
    let mut lines = maps.split(|byte| *byte == b'\n');
    let line = lines.find(|line| line.ends_with(b" [vvar]"))?;
    let start = str::from_utf8(line).ok()?.split('-').next()?;
    let start = usize::from_str_radix(start, 16).ok()?;
    kernel_can_read(start).then_some(start)
}

/// Finds the clock's nanoseconds, which follow its seconds. A tick may spoil one attempt.
fn search(page: usize) -> Option<*const u64> {
    let attempt = |_| {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        let wanted = [time.tv_sec as u64, time.tv_nsec as u64];
        let mut pairs = (page..page + PAGE_BYTES - 8).step_by(8);
        // SAFETY: the pair lies in the page, which is readable.
        let found = pairs.find(|at| unsafe { (*at as *const [u64; 2]).read_volatile() } == wanted);
        found.map(|at| (at + 8) as *const u64)
    };
    (0..3).find_map(attempt)
}
