//! Serves `scorep.user.force_finalize`: the program connects, and goes on when the connection
//! closes.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use lanescope_format::time::Nanos;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{Shutdown, shutdown};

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
        // This makes a waiting `accept` fail, which ends `serve`.
        let _ = shutdown(&self.listener, Shutdown::Both);
    }
}

/// An abstract socket has no permissions, so any user of the machine could connect to it.
fn is_own_user(connection: &UnixStream) -> bool {
    socket_peercred(connection).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}
