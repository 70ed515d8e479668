//! What the launcher inherited and the program must inherit too. Rust's runtime changes some of it
//! before `main`: it ignores SIGPIPE, and opens `/dev/null` on a standard descriptor that is
//! closed.

use std::sync::OnceLock;

struct Inheritance {
    /// Whether each of the signals that the launcher changes was ignored.
    ignored: [(libc::c_int, bool); 2],
    /// Whether each standard descriptor was closed.
    closed: [bool; 3],
    blocked: libc::sigset_t,
}

static INHERITED: OnceLock<Inheritance> = OnceLock::new();

/// The loader calls this before Rust's runtime has changed anything.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = observe;

extern "C" fn observe() {
    // SAFETY: these calls only read the process's state, into values for which zeros are valid.
    INHERITED.get_or_init(|| unsafe {
        let ignored = [libc::SIGPIPE, libc::SIGCHLD].map(|signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action.sa_sigaction == libc::SIG_IGN)
        });
        let mut blocked = std::mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, std::ptr::null(), &mut blocked);
        Inheritance {
            ignored,
            closed: [0, 1, 2].map(|file| libc::fcntl(file, libc::F_GETFD) < 0),
            blocked,
        }
    });
}

pub fn restore_signal_mask() {
    if let Some(inherited) = INHERITED.get() {
        // SAFETY: the set came from the kernel.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &inherited.blocked, std::ptr::null_mut()) };
    }
}

/// Restores all that was inherited. The child calls this between fork and exec.
pub fn restore_all() {
    let Some(inherited) = INHERITED.get() else {
        return;
    };
    // SAFETY: each call is safe after a fork, and the child is about to exec.
    unsafe {
        for (signal, is_ignored) in inherited.ignored {
            libc::signal(
                signal,
                if is_ignored {
                    libc::SIG_IGN
                } else {
                    libc::SIG_DFL
                },
            );
        }
        for (file, _) in (0..)
            .zip(inherited.closed)
            .filter(|(_, is_closed)| *is_closed)
        {
            libc::close(file);
        }
    }
    restore_signal_mask();
}

/// Points every inherited descriptor but stderr at `/dev/null`, so that the program holds the only
/// copy.
pub fn let_go_of_streams() {
    let names = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    let open: Vec<libc::c_int> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect();
    let Ok(null) = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
    else {
        return;
    };
    // SAFETY: no value in this process owns a descriptor without the close-on-exec flag.
    unsafe {
        for file in open
            .into_iter()
            .filter(|file| *file != libc::STDERR_FILENO && libc::fcntl(*file, libc::F_GETFD) == 0)
        {
            libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&null), file);
        }
    }
}
