//! What makes a thread's ticks, and how much of its time each stands for.
//!
//! Every thread has a timer on its CPU clock, which the kernel looks at only on its own ticks, some
//! 250 times a second. Where more is wanted and allowed, a perf event gives the ticks in user code,
//! and the timer's are left to stand for the time in the kernel.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lanescope_sys::perf;

use super::signal::SIGNAL;
use crate::arch::system_call;

/// This and the next two are `F_SETSIG`, `F_SETOWN_EX` and `F_OWNER_TID`.
const SET_SIGNAL: libc::c_int = 10;
const SET_OWNER: libc::c_int = 15;
const OWNER_IS_THREAD: libc::c_int = 0;

/// The kernel's numbers for a thread's clocks. The first two count its ticks.
#[derive(Clone, Copy)]
enum Clock {
    UserAndKernel = 4,
    User = 5,
    Exact = 6,
}

impl Clock {
    fn id(self, tid: u32) -> libc::clockid_t {
        (!tid << 3 | self as u32) as libc::clockid_t
    }

    fn read(self, tid: u32) -> Option<u64> {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        let arguments = [
            self.id(tid) as usize,
            (&raw mut time).expose_provenance(),
            0,
            0,
        ];
        // SAFETY: the kernel writes one time.
        let result = unsafe { system_call(libc::SYS_clock_gettime, arguments) };
        (result == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

pub fn cpu_ns(tid: u32) -> Option<u64> {
    Clock::Exact.read(tid)
}

fn kernel_ns(tid: u32) -> Option<u64> {
    Some(
        Clock::UserAndKernel
            .read(tid)?
            .saturating_sub(Clock::User.read(tid)?),
    )
}

/// How much of a thread's CPU time its ticks have stood for. It is safe in a signal handler.
#[derive(Default)]
pub struct Account {
    ticked_ns: AtomicU64,
    kernel_ns: AtomicU64,
    /// Whether the perf event's ticks have begun.
    has_perf: AtomicBool,
}

impl Account {
    pub fn starting_at(cpu_ns: u64) -> Self {
        Self {
            ticked_ns: cpu_ns.into(),
            ..Self::default()
        }
    }

    pub fn ticked_ns(&self) -> u64 {
        self.ticked_ns.load(Relaxed)
    }

    /// Returns the CPU time that no tick has stood for yet.
    fn owed_ns(&self, tid: u32) -> u64 {
        cpu_ns(tid).unwrap_or(0).saturating_sub(self.ticked_ns())
    }

    /// Returns what is owed as the thread ends. With a perf event that is one period at most, since
    /// its ticks drift over a long life.
    pub fn last_owed_ns(&self, tid: u32, period: Duration) -> u64 {
        let most = if self.has_perf.load(Relaxed) {
            period.as_nanos() as u64
        } else {
            u64::MAX
        };
        self.owed_ns(tid).min(most)
    }

    /// Leaves all the thread's time so far out of later ticks.
    pub fn write_off(&self, tid: u32) {
        self.ticked_ns.store(cpu_ns(tid).unwrap_or(0), Relaxed);
    }

    pub fn perf_tick(&self, tid: u32, period: Duration) -> u64 {
        if self.has_perf.swap(true, Relaxed) {
            return self.charge(out_of_step(period).as_nanos() as u64);
        }
        self.kernel_ns.store(kernel_ns(tid).unwrap_or(0), Relaxed);
        self.charge(self.owed_ns(tid))
    }

    pub fn timer_tick(&self, tid: u32) -> u64 {
        let in_kernel_ns = self
            .has_perf
            .load(Relaxed)
            .then(|| kernel_ns(tid))
            .flatten();
        let most = in_kernel_ns
            .map(|now_ns| now_ns.saturating_sub(self.kernel_ns.fetch_max(now_ns, Relaxed)));
        self.charge(self.owed_ns(tid).min(most.unwrap_or(u64::MAX)))
    }

    /// Makes the next tick stand for all that is owed.
    pub fn settle_at_next_tick(&self) {
        self.has_perf.store(false, Relaxed);
    }

    pub fn end_perf(&self, tid: u32) {
        if self.has_perf.swap(false, Relaxed) {
            self.write_off(tid);
        }
    }

    fn charge(&self, nanos: u64) -> u64 {
        self.ticked_ns.fetch_add(nanos, Relaxed);
        nanos
    }
}

pub struct Timer(libc::timer_t);

// SAFETY: a timer belongs to the process.
unsafe impl Send for Timer {}

impl Timer {
    pub fn start(tid: u32, period: Duration) -> io::Result<Self> {
        // Before Linux 5.10 a timer may fire within a system call, and cut it short, unless it
        // counts user time.
        static FIRES_ON_RETURN: LazyLock<bool> = LazyLock::new(|| {
            let release = rustix::system::uname()
                .release()
                .to_string_lossy()
                .into_owned();
            release
                .split('.')
                .take(2)
                .map(|number| number.parse().unwrap_or(0_u32))
                .ge([5, 10])
        });
        let clock = if *FIRES_ON_RETURN {
            Clock::Exact
        } else {
            Clock::User
        };
        let period = libc::timespec {
            tv_sec: period.as_secs() as _,
            tv_nsec: period.subsec_nanos().into(),
        };
        // SAFETY: zeros are a valid event, and each pointer leads to what the call expects.
        unsafe {
            let (mut event, mut id): (libc::sigevent, _) =
                (std::mem::zeroed(), std::ptr::null_mut());
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = SIGNAL;
            event.sigev_notify_thread_id = tid as _;
            checked(libc::timer_create(clock.id(tid), &mut event, &mut id))?;
            let timer = Self(id);
            let times = libc::itimerspec {
                it_interval: period,
                it_value: period,
            };
            checked(libc::timer_settime(id, 0, &times, std::ptr::null_mut())).map(|()| timer)
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is this one's own.
        unsafe { libc::timer_delete(self.0) };
    }
}

/// Makes a period slightly odd. A round one would keep meeting the kernel's ticks, and whatever the
/// program does each millisecond.
pub fn out_of_step(period: Duration) -> Duration {
    period + period / 137
}

/// Opens a perf event that signals the thread for as long as it is open.
pub fn open_perf_event(tid: u32, period: Duration) -> io::Result<OwnedFd> {
    let event = perf::open_cpu_clock(tid, out_of_step(period), 0)?;
    // SAFETY: each request gets the argument that it expects.
    unsafe {
        checked(libc::fcntl(
            event.as_raw_fd(),
            SET_OWNER,
            &[OWNER_IS_THREAD, tid as _],
        ))?;
        checked(libc::fcntl(event.as_raw_fd(), SET_SIGNAL, SIGNAL))?;
        checked(libc::fcntl(event.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC))?;
    }
    Ok(event)
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
