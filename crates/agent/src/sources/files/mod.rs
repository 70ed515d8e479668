//! POSIX I/O and stdio, for `--io`, through [wrappers](imports) of the C library's functions.

mod calls;
mod paths;
mod stdio;

use self::calls::{Function, Shape};
use crate::core::session::Session;
use crate::core::source::Source;
use crate::hook::imports::{self, Wrapper, wrapper};

/// The source of I/O calls.
pub struct Files;

impl Source for Files {
    fn prepare(&self, session: &'static Session) {
        if session.settings.options.io {
            imports::add(wrappers());
            stdio::prepare();
        }
    }

    fn start(&self, session: &'static Session) {
        if session.settings.options.io {
            stdio::start();
        }
    }
}

macro_rules! table {
    ($($shape:expr => $($name:ident)*;)*) => {
        vec![$($({
            static FUNCTION: Function = Function::new();
            wrapper!($name, &FUNCTION.original, |arguments| {
                FUNCTION.call(stringify!($name), $shape, arguments)
            })
        }),*),*]
    };
}

fn wrappers() -> Vec<Wrapper> {
    table! {
        Shape::Open(0) => open open64 __open_2 __open64_2;
        Shape::Open(1) => openat openat64 __openat_2 __openat64_2;
        Shape::Create => creat creat64;
        Shape::OpenStream => fopen fopen64 freopen freopen64;
        Shape::READ => read __read_chk;
        Shape::Transfer { writes: false, is_vector: false, has_offset: true } =>
            pread pread64 __pread_chk __pread64_chk;
        Shape::Transfer { writes: false, is_vector: true, has_offset: false } => readv;
        Shape::Transfer { writes: false, is_vector: true, has_offset: true } =>
            preadv preadv64 preadv2 preadv64v2;
        Shape::WRITE => write;
        Shape::Transfer { writes: true, is_vector: false, has_offset: true } => pwrite pwrite64;
        Shape::Transfer { writes: true, is_vector: true, has_offset: false } => writev;
        Shape::Transfer { writes: true, is_vector: true, has_offset: true } =>
            pwritev pwritev64 pwritev2 pwritev64v2;
        Shape::Copy { from: 1, to: 0, len: 3 } => sendfile sendfile64;
        Shape::Copy { from: 0, to: 2, len: 4 } => copy_file_range splice;
        Shape::Seek => lseek lseek64;
        Shape::Sync => fsync fdatasync;
        Shape::Close => close;
        Shape::Replace => dup2 dup3;
        Shape::CloseOthers => close_range closedir closefrom fclose pclose;
    }
}
