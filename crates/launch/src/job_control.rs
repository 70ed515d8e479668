//! Makes the launcher stop when the program stops.
//!
//! A shell watches only the process that it started, which is the launcher. If the program stopped
//! and the launcher kept waiting, the shell would never take the terminal back.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::process::{Pid, WaitId, WaitIdOptions};

use crate::signal_monitor::SignalMonitor;

/// The signals that stop a process and that it may also catch or ignore. The launcher blocks them,
/// so that the program alone decides whether the job stops.
pub const STOP_REQUESTS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// The signal that has stopped the launcher's child, if it is stopped now.
fn stopping_signal(program: libc::pid_t) -> Option<c_int> {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::waitid(WaitId::Pid(Pid::from_raw(program)?), options)
        .ok()??
        .stopping_signal()
}

/// Whether the launcher has been told to continue and has not acted on that yet.
pub fn is_continue_pending() -> bool {
    // SAFETY: zeros are a valid signal set, which the kernel fills.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGCONT) == 1
    }
}

/// If the program is stopped, stops the launcher by the same signal, and returns once either is
/// continued.
pub fn stop_with(program: libc::pid_t, monitor: &mut SignalMonitor) {
    let Some(signal) = stopping_signal(program).filter(|_| !is_continue_pending()) else {
        return;
    };
    // An interactive shell moves to a process group of its own and takes the terminal along.
    let terminal = File::open("/dev/tty")
        .ok()
        .filter(|terminal| foreground_group(terminal) == program);
    monitor.while_watching(program, || stop_by(signal));
    // SAFETY: these calls take only numbers. SIGTTOU is blocked, so the last cannot stop the
    // launcher.
    unsafe {
        // `fg` has given the terminal to the launcher's group, which is the only one that the shell
        // knows.
        if let Some(terminal) =
            terminal.filter(|terminal| foreground_group(terminal) == libc::getpgrp())
        {
            libc::tcsetpgrp(terminal.as_raw_fd(), program);
        }
    }
}

/// Continues the program if it is still stopped, along with its process group if it leads one.
pub fn continue_if_stopped(program: libc::pid_t) {
    if stopping_signal(program).is_some() {
        // SAFETY: the pid is the launcher's own child, not yet reaped.
        unsafe {
            libc::kill(
                if libc::getpgid(program) == program {
                    -program
                } else {
                    program
                },
                libc::SIGCONT,
            )
        };
    }
}

fn foreground_group(terminal: &File) -> libc::pid_t {
    // SAFETY: the descriptor is open.
    unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) }
}

/// Stops the calling process, even if it blocks or ignores `signal`.
fn stop_by(signal: c_int) {
    // SAFETY: zeros are an empty signal set, and the disposition and the mask are put back. For
    // SIGSTOP, which needs neither change, both are refused harmlessly.
    unsafe {
        let (mut only_signal, mut mask) = std::mem::zeroed();
        libc::sigaddset(&mut only_signal, signal);
        let disposition = libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_signal, &mut mask);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
        libc::signal(signal, disposition);
    }
}
