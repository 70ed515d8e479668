//! Serves `scorep.user.force_finalize`: the program connects, and goes on when the connection
//! closes.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use lanescope_format::time::Nanos;

/// The socket that requests come to. It is an abstract one with no file, so a kill leaves nothing
/// behind.
pub struct Requests {
    pub name: String,
    listener: UnixListener,
}

impl Requests {
    pub fn listen() -> io::Result<Self> {
        let name = format!("lanescope-scorep-{}-{}", std::process::id(), Nanos::now().0);
        Ok(Self {
            listener: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?,
            name,
        })
    }

    /// Calls `write` for each request, until [`Self::stop`].
    pub fn serve(&self, write: impl Fn()) {
        self.listener
            .incoming()
            .map_while(Result::ok)
            .filter(is_own_user)
            .for_each(|_connection| write());
    }

    pub fn stop(&self) {
        // SAFETY: the descriptor is open. This makes a waiting `accept` fail.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

fn is_own_user(connection: &UnixStream) -> bool {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of::<libc::ucred>() as u32;
    // SAFETY: the option fills in this structure.
    unsafe {
        let peer_place = (&raw mut peer).cast();
        libc::getsockopt(
            connection.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            peer_place,
            &mut len,
        ) == 0
            && peer.uid == libc::geteuid()
    }
}
