//! POSIX I/O and stdio, for `--io`. Each loaded object's imports are redirected, so without the
//! option no call pays anything, and another tool that stands in front of the C library still sees
//! every call.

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

/// The source of I/O calls.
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
            // The interpreter's import of `fopen` may just have been taken from the agent's other
            // use of it.
            python::hide_agent_threads();
        }
    }
}

macro_rules! wrappers {
    ($($shape:expr => $($name:ident)*;)*) => {
        [$($({
            static FUNCTION: Function = Function::new();
            /// # Safety
            /// The arguments must be valid for the function that this stands in for.
            unsafe extern "C-unwind" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
                // SAFETY: these are the program's own arguments.
                unsafe { FUNCTION.call(stringify!($name), $shape, [a, b, c, d, e, f]) }
            }
            (concat!(stringify!($name), "\0"), &FUNCTION, wrapper as *const ())
        }),*),*]
    };
}

fn redirect_calls() {
    let wrappers = wrappers! {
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
