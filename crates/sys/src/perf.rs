//! The one perf event that sampling uses, and what may stand in its way.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use perf_event_open_sys::{bindings, perf_event_open};
use rustix::time::{ClockId, clock_getres};

/// The mask of x86-64's frame, stack and instruction pointers in perf's numbering of registers.
const X86_64_BP_SP_IP: u64 = 0b111 << 6;

/// How often the kernel looks at a running thread, and so the shortest period of a timer on its CPU
/// time.
pub fn kernel_tick() -> Duration {
    clock_getres(ClockId::MonotonicCoarse)
        .try_into()
        .unwrap_or_default()
}

/// Opens an event that overflows after each `period` that the thread has run, if the thread is in
/// user code then. That needs no privilege and no hardware counter.
///
/// If `stack_bytes` is not 0, each overflow records its time, x86-64's frame, stack and instruction
/// pointers, and that much of the stack.
pub fn open_cpu_clock(tid: u32, period: Duration, stack_bytes: u32) -> io::Result<OwnedFd> {
    let mut attributes = bindings::perf_event_attr {
        type_: bindings::PERF_TYPE_SOFTWARE,
        size: bindings::PERF_ATTR_SIZE_VER3,
        config: bindings::PERF_COUNT_SW_CPU_CLOCK.into(),
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    if stack_bytes > 0 {
        attributes.sample_type = (bindings::PERF_SAMPLE_TIME
            | bindings::PERF_SAMPLE_REGS_USER
            | bindings::PERF_SAMPLE_STACK_USER)
            .into();
        attributes.sample_regs_user = X86_64_BP_SP_IP;
        attributes.sample_stack_user = stack_bytes;
        attributes.clockid = libc::CLOCK_MONOTONIC;
        attributes.set_use_clockid(1);
        // Nobody waits to be woken.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = u32::MAX;
    }
    // SAFETY: the attributes are valid, and the descriptor is new.
    unsafe {
        match perf_event_open(
            &mut attributes,
            tid as _,
            -1,
            -1,
            bindings::PERF_FLAG_FD_CLOEXEC.into(),
        ) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

/// Says why the calling thread cannot [open the event](open_cpu_clock), if it cannot. A seccomp
/// filter may kill a process for trying, so under one a child makes the attempt.
pub fn obstacle() -> Option<io::Error> {
    let attempt = || open_cpu_clock(0, Duration::from_secs(1), 0).err();
    // SAFETY: the child makes only system calls. It ends with no signal, and no ordinary wait finds
    // it.
    unsafe {
        if libc::prctl(libc::PR_GET_SECCOMP) == 0 {
            return attempt();
        }
        let mut status = 0;
        match libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) {
            0 => {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                let code = attempt().and_then(|error| error.raw_os_error());
                libc::syscall(libc::SYS_exit_group, code.unwrap_or(0));
            }
            child
                if child > 0
                    && libc::syscall(libc::SYS_wait4, child, &mut status, libc::__WCLONE, 0)
                        > 0 => {}
            _ => return Some(io::Error::last_os_error()),
        }
        let code = if libc::WIFEXITED(status) {
            libc::WEXITSTATUS(status)
        } else {
            libc::EPERM
        };
        (code != 0).then(|| io::Error::from_raw_os_error(code))
    }
}
