//! POSIX I/O and stdio, for `--io`. Each loaded object's imports are redirected, so without the option no call pays
//! anything, and another tool that stands in front of the C library still sees every call.

mod calls;
mod paths;
mod stdio;

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use self::calls::{Function, Shape};
use crate::core::session::Session;
use crate::core::source::Source;
use crate::hook::imports::Redirector;
use crate::hook::objects::{self, Redirection};
use crate::sources::python;

static REDIRECTOR: Redirector = Redirector::new();
static IS_STARTED: AtomicBool = AtomicBool::new(false);

pub struct Files;

impl Source for Files {
    fn start(&self, session: &'static Session) {
        if session.settings.options.io {
            redirect_calls();
        }
    }

    fn libraries_changed(&self) {
        REDIRECTOR.enter_new_objects();
        if IS_STARTED.load(Relaxed) {
            // The interpreter's import of `fopen` may just have been taken from the agent's other use of it.
            python::hide_agent_threads();
        }
    }
}

macro_rules! wrappers {
    ($($shape:expr => $($name:ident)*;)*) => {
        [$($({
            static FUNCTION: Function = Function::new();
            unsafe extern "C-unwind" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
                // SAFETY: the program's own call.
                unsafe { FUNCTION.call(stringify!($name), $shape, [a, b, c, d, e, f]) }
            }
            (concat!(stringify!($name), "\0"), &FUNCTION, wrapper as *const ())
        }),*),*]
    };
}

fn redirect_calls() {
    const fn transfer(writes: bool, is_vector: bool, has_offset: bool) -> Shape {
        Shape::Transfer {
            writes,
            is_vector,
            has_offset,
        }
    }
    let wrappers = wrappers! {
        Shape::Open(0) => open open64 __open_2 __open64_2;
        Shape::Open(1) => openat openat64 __openat_2 __openat64_2;
        Shape::Create => creat creat64;
        Shape::OpenStream => fopen fopen64 freopen freopen64;
        Shape::READ => read __read_chk;
        transfer(false, false, true) => pread pread64 __pread_chk __pread64_chk;
        transfer(false, true, false) => readv;
        transfer(false, true, true) => preadv preadv64 preadv2 preadv64v2;
        Shape::WRITE => write;
        transfer(true, false, true) => pwrite pwrite64;
        transfer(true, true, false) => writev;
        transfer(true, true, true) => pwritev pwritev64 pwritev2 pwritev64v2;
        Shape::Copy { from: 1, to: 0, len: 3 } => sendfile sendfile64;
        Shape::Copy { from: 0, to: 2, len: 4 } => copy_file_range splice;
        Shape::Seek => lseek lseek64;
        Shape::Sync => fsync fdatasync;
        Shape::Close => close;
        Shape::Replace => dup2 dup3;
        Shape::CloseOthers => close_range closedir closefrom fclose pclose;
    };
    let redirections = wrappers
        .into_iter()
        .filter_map(|(name, function, wrapper)| {
            let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
            let original = objects::first_export(name)?;
            function.set_original(original.addr());
            Some((
                name.to_bytes(),
                Redirection {
                    original: original.addr(),
                    replacement: wrapper.addr(),
                },
            ))
        });
    REDIRECTOR.start(|| redirections.collect());
    stdio::start();
    IS_STARTED.store(true, Relaxed);
}
