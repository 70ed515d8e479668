//! Asks the kernel who is at each end of a socket. These calls may set `errno`.
//!
//! They go past the C library's functions, in front of which another tool may stand. If that tool
//! wrote to a socket from there, it would bring the thread back here without end.

use std::ffi::{c_int, c_long};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use lanescope_sys::stack_text::StackText;
use libc::{sockaddr_in, sockaddr_in6, sockaddr_storage, sockaddr_un, socklen_t};

pub enum Address {
    Internet(SocketAddr),
    /// The socket's path, which is empty if it has none. An abstract name begins with `@`.
    Unix(StackText<112>),
}

impl Address {
    pub fn own(descriptor: c_int) -> Option<Self> {
        Self::ask(libc::SYS_getsockname, descriptor)
    }

    pub fn peer(descriptor: c_int) -> Option<Self> {
        Self::ask(libc::SYS_getpeername, descriptor)
    }

    fn ask(query: c_long, descriptor: c_int) -> Option<Self> {
        // SAFETY: zeros are a valid address, the kernel writes no more than `len` bytes, and the
        // storage is large and aligned enough for the structure of each family.
        unsafe {
            let mut storage: sockaddr_storage = std::mem::zeroed();
            let mut len = size_of_val(&storage) as socklen_t;
            let address = &raw mut storage;
            (libc::syscall(query, descriptor, address, &raw mut len) == 0).then_some(())?;
            Some(match c_int::from((*address).ss_family) {
                libc::AF_INET => {
                    let address = address.cast::<sockaddr_in>().read();
                    let host = Ipv4Addr::from(u32::from_be(address.sin_addr.s_addr));
                    Self::Internet((host, u16::from_be(address.sin_port)).into())
                }
                libc::AF_INET6 => {
                    let address = address.cast::<sockaddr_in6>().read();
                    let host = Ipv6Addr::from(address.sin6_addr.s6_addr).to_canonical();
                    Self::Internet((host, u16::from_be(address.sin6_port)).into())
                }
                libc::AF_UNIX => {
                    let path = (*address.cast::<sockaddr_un>()).sun_path;
                    Self::Unix(unix_name(&path.map(|byte| byte as u8)))
                }
                _ => return None,
            })
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Internet(address) => address.to_string().into_bytes(),
            Self::Unix(name) => name.as_bytes().to_vec(),
        }
    }
}

/// `path` is padded with zeros, and has one more in front if the name is abstract.
fn unix_name(path: &[u8]) -> StackText<112> {
    let mut parts = path.split(|byte| *byte == 0);
    match [parts.next(), parts.next()].map(Option::unwrap_or_default) {
        [[], name @ [_, ..]] => StackText::of(&[b"@", name]),
        [name, _] => StackText::of(&[name]),
    }
}

/// Returns the pid of the process that connected to this Unix socket.
pub fn peer_pid(descriptor: c_int) -> Option<u32> {
    // SAFETY: zeros are valid credentials, and the kernel writes no more than `len` bytes.
    unsafe {
        let mut peer: libc::ucred = std::mem::zeroed();
        let mut len = size_of_val(&peer) as socklen_t;
        let result = libc::syscall(
            libc::SYS_getsockopt,
            descriptor,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            &raw mut peer,
            &raw mut len,
        );
        (result == 0).then_some(peer.pid as u32)
    }
}
