//! Tells a signal to the launcher alone, which must be passed on, from one to the whole process
//! group, which the program has had already. The signal itself does not say. So an idle process
//! sits in the group with signals blocked, and the launcher asks it whether it got the signal too.
//!
//! The same process keeps watch while the launcher is stopped, since someone may continue or kill
//! the program by its own pid, and a stopped launcher would never notice.

use std::ffi::{c_char, c_int};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// A request is one byte: a signal's number, or this. The first `WATCH` is followed by the pid to
/// watch, and the second ends the watch.
const WATCH: u8 = 0;
const WATCH_PERIOD: Duration = Duration::from_millis(20);

/// The launcher's handle on the idle process.
pub struct SignalMonitor {
    pid: libc::pid_t,
    socket: UnixStream,
}

impl SignalMonitor {
    /// Forks the monitor. The caller must have only one thread, and must have blocked the signals
    /// of interest.
    pub fn start() -> Option<Self> {
        let (socket, far_end) = UnixStream::pair().ok()?;
        socket.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
        // SAFETY: the process has one thread, so the child may go on running Rust.
        match unsafe { libc::fork() } {
            -1 => None,
            0 => {
                drop(socket);
                serve(far_end)
            }
            pid => Some(Self { pid, socket }),
        }
    }

    pub fn pid(&self) -> libc::pid_t {
        self.pid
    }

    /// Calls `stop`, and has the launcher continued as soon as `program` is no longer stopped.
    pub fn while_watching(&mut self, program: libc::pid_t, stop: impl FnOnce()) {
        if self
            .socket
            .write_all(&[&[WATCH][..], &program.to_ne_bytes()].concat())
            .is_ok()
        {
            stop();
            let _ = self.socket.write_all(&[WATCH]);
        }
    }

    /// Whether the monitor has `signal` pending too. Asking takes the signal.
    pub fn also_got(&mut self, signal: c_int) -> bool {
        let mut answer = [0];
        self.socket
            .write_all(&[signal as u8])
            .and_then(|()| self.socket.read_exact(&mut answer))
            .is_ok()
            && answer == [1]
    }
}

impl Drop for SignalMonitor {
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

/// The monitor's main loop, which answers requests until the launcher is gone.
fn serve(mut socket: UnixStream) -> ! {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    let command_len: usize = std::env::args_os().map(|word| word.len() + 1).sum();
    // SAFETY: the arguments lie side by side from the first, and nothing reads them again.
    unsafe {
        // Under the launcher's name, `pkill lanescope` would look like a signal to the group.
        libc::prctl(libc::PR_SET_NAME, c"signal-monitor".as_ptr());
        program_invocation_name.write_bytes(0, command_len);
        libc::close(libc::STDERR_FILENO);
    }
    crate::inheritance::let_go_of_streams();
    while answer(&mut socket).is_ok() {}
    // SAFETY: ends the copy without running the launcher's exit handlers.
    unsafe { libc::_exit(0) }
}

fn answer(socket: &mut UnixStream) -> io::Result<()> {
    let mut request = [0];
    socket.read_exact(&mut request)?;
    match request {
        [WATCH] => watch(socket),
        [signal] => socket.write_all(&[take_pending(signal.into()).into()]),
    }
}

/// Continues the launcher once the program is no longer stopped. It repeats SIGCONT until the
/// launcher ends the watch, because the first may come before the launcher has stopped.
fn watch(socket: &mut UnixStream) -> io::Result<()> {
    let mut program = [0; size_of::<libc::pid_t>()];
    socket.read_exact(&mut program)?;
    let program = libc::pid_t::from_ne_bytes(program);
    let launcher = rustix::process::getppid();
    socket.set_read_timeout(Some(WATCH_PERIOD))?;
    while socket
        .read_exact(&mut [0])
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    {
        if let Some(launcher) = launcher.filter(|_| !is_stopped(program)) {
            rustix::process::kill_process(launcher, rustix::process::Signal::CONT)?;
        }
    }
    socket.set_read_timeout(None)
}

/// Whether the process is stopped. Its state is then `T`, or `t` if a debugger is attached.
fn is_stopped(pid: libc::pid_t) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    matches!(
        stat.rsplit(|byte| *byte == b')').next(),
        Some([b' ', b'T' | b't', ..])
    )
}
