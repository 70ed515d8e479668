//! Tells a signal to the launcher alone, which must be passed on, from one to the whole process group, which
//! the program has had already. The signal itself does not say. So an idle process sits in the group with
//! signals blocked, and the launcher asks it whether it got the signal too.

use std::ffi::{c_char, c_int};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub struct Witness {
    pid: libc::pid_t,
    line: UnixStream,
}

impl Witness {
    /// The caller must have one thread, and the signals of interest blocked.
    pub fn start() -> Option<Self> {
        let (line, far_end) = UnixStream::pair().ok()?;
        line.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
        // SAFETY: the process has one thread, so the child may go on running Rust.
        match unsafe { libc::fork() } {
            -1 => None,
            0 => {
                drop(line);
                testify(far_end)
            }
            pid => Some(Self { pid, line }),
        }
    }

    pub fn also_got(&mut self, signal: c_int) -> bool {
        let mut answer = [0];
        self.line.write_all(&[signal as u8]).and_then(|()| self.line.read_exact(&mut answer)).is_ok()
            && answer == [1]
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // SAFETY: the pid is this process's own child, not yet reaped.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            libc::syscall(libc::SYS_wait4, self.pid, 0_usize, 0, 0_usize);
        }
    }
}

/// Takes `signal` if it is pending.
pub fn take_pending(signal: c_int) -> bool {
    // SAFETY: zeros are an empty set, and a timeout of no time.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::sigtimedwait(&set, std::ptr::null_mut(), &std::mem::zeroed()) == signal
    }
}

/// Answers until the launcher is gone.
fn testify(mut line: UnixStream) -> ! {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    let command_len: usize = std::env::args_os().map(|word| word.len() + 1).sum();
    // SAFETY: the arguments lie side by side from the first, and nothing reads them again.
    unsafe {
        // Under the launcher's name, `pkill lanescope` would look like a signal to the group.
        libc::prctl(libc::PR_SET_NAME, c"signal-witness".as_ptr());
        program_invocation_name.write_bytes(0, command_len);
        libc::close(libc::STDERR_FILENO);
    }
    crate::inheritance::let_go_of_streams();
    let mut signal = [0];
    while line.read_exact(&mut signal).is_ok()
        && line.write_all(&[take_pending(signal[0].into()).into()]).is_ok()
    {}
    // SAFETY: ends the copy without running the launcher's exit handlers.
    unsafe { libc::_exit(0) }
}
