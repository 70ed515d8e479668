//! Records one I/O call. It may come from a signal handler or a `vfork` child, and may be
//! cancelled, so nothing here needs dropping.

use lanescope_format::loss::LossCode;
use lanescope_format::record::files::Request;
use lanescope_format::record::{Record, SiteId, Text};

use super::{paths, stdio};
use crate::core::recorder::{self, StoredSite, Thread};
use crate::core::{guard, peek};
use crate::hook::imports::{Arguments, Original};
use crate::sources::python;

pub struct Function {
    pub original: Original,
    site: StoredSite,
}

/// How a function's arguments are laid out.
#[derive(Clone, Copy)]
pub enum Shape {
    /// The function opens a file. The path is the argument at this index, and the flags follow it.
    Open(usize),
    Create,
    /// `fopen` or `freopen`.
    OpenStream,
    Transfer {
        writes: bool,
        is_vector: bool,
        has_offset: bool,
    },
    /// The kernel copies from one descriptor to another. These are the indices of the arguments.
    Copy {
        from: usize,
        to: usize,
        len: usize,
    },
    Seek,
    Sync,
    Close,
    /// The call is not recorded, but it puts another file behind its second argument.
    Replace,
    /// The call is not recorded, but it closes descriptors.
    CloseOthers,
}

impl Function {
    pub const fn new() -> Self {
        Self {
            original: Original::new(),
            site: StoredSite::new(),
        }
    }

    /// Calls the original, and records that.
    ///
    /// # Safety
    /// These must be the program's own arguments to the original.
    pub unsafe fn call(&self, name: &str, shape: Shape, arguments: Arguments) -> isize {
        // SAFETY: these are the program's own arguments.
        let call = || unsafe { self.original.call(arguments) };
        match shape {
            // SAFETY: these are the program's own arguments.
            Shape::OpenStream => unsafe { stdio::open(self, name, arguments) },
            Shape::Copy { from, to, len } => {
                let on = |place: usize| [arguments[place], 0, arguments[len], 0, 0, 0];
                self.record(name, Shape::READ, on(from), || {
                    self.record(name, Shape::WRITE, on(to), call)
                })
            }
            _ => self.record(name, shape, arguments, call),
        }
    }

    /// Records `call` as a system call of this shape, with these arguments.
    pub fn record(
        &self,
        name: &str,
        shape: Shape,
        arguments: Arguments,
        call: impl FnOnce() -> isize,
    ) -> isize {
        let site = guard::run(None, || self.enter(name, shape, arguments));
        shape.forget_paths(arguments);
        let result = call();
        // This is done again, since another thread may have looked the path up meanwhile.
        shape.forget_paths(arguments);
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0) as u32;
        let value = if matches!(shape, Shape::Transfer { .. } | Shape::Seek) {
            result
        } else {
            result as i32 as isize
        };
        if matches!(shape, Shape::Open(_) | Shape::Create) {
            paths::forget(value as i32);
        }
        site.inspect(|site| {
            guard::run((), || {
                exit(*site, shape, u64::try_from(value).map_err(|_| errno))
            })
        });
        result
    }

    /// Begins the call's span, and returns its site if it is recorded.
    #[inline(never)]
    fn enter(&self, name: &str, shape: Shape, arguments: Arguments) -> Option<SiteId> {
        let [first, second, third, fourth, ..] = arguments;
        let opens = matches!(shape, Shape::Open(_) | Shape::Create);
        let descriptor = (!opens).then_some(first as i32);
        if recorder::is_paused() || descriptor.is_some_and(paths::is_no_file) {
            return None;
        }
        let (request, given_path) = match shape {
            Shape::Open(index) => (
                Request::Open {
                    flags: arguments[index + 1] as u32,
                },
                arguments[index],
            ),
            Shape::Create => (
                Request::Open {
                    flags: (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u32,
                },
                first,
            ),
            Shape::Transfer {
                writes,
                is_vector,
                has_offset,
            } => {
                let bytes = if is_vector {
                    vector_bytes(second, third as i32)
                } else {
                    Some(third as u64)
                };
                let offset = Some(fourth as i64).filter(|offset| has_offset && *offset >= 0);
                (
                    if writes {
                        Request::Write { bytes, offset }
                    } else {
                        Request::Read { bytes, offset }
                    },
                    0,
                )
            }
            Shape::Seek => (
                Request::Seek {
                    offset: second as i64,
                    whence: third as u8,
                },
                0,
            ),
            Shape::Sync => (Request::Sync, 0),
            Shape::Close => (Request::Close, 0),
            Shape::OpenStream | Shape::Copy { .. } | Shape::Replace | Shape::CloseOthers => {
                return None;
            }
        };
        recorder::current().filter(|image| image.is_this_process())?;
        let mut room = [0; paths::MAX_BYTES];
        let path = match descriptor {
            Some(descriptor) => paths::of(descriptor, &mut room)?,
            None => peek::text(given_path as *const _, paths::MAX_BYTES).unwrap_or_default(),
        };
        let thread = Thread::current();
        let site = if thread.is_interrupted() {
            self.site.get()
        } else {
            self.site.of_api_function(name)
        };
        let Some(site) = site else {
            recorder::count_loss(
                LossCode::IoMissing,
                "I/O calls in signal handlers were not recorded",
                1,
            );
            return None;
        };
        // A write to a standard stream is how signal handlers speak, and finding the line is not
        // safe there.
        let has_line = !thread.is_interrupted()
            && descriptor.is_none_or(|descriptor| descriptor > libc::STDERR_FILENO);
        thread.enter_with(Record::FileCall {
            site,
            origin: has_line.then(python::origin).flatten(),
            request,
            descriptor: descriptor.map(|descriptor| descriptor as u32),
            path: Text(path),
        });
        Some(site)
    }
}

#[inline(never)]
fn exit(site: SiteId, shape: Shape, result: Result<u64, u32>) {
    let mut room = [0; paths::MAX_BYTES];
    let opened = result
        .ok()
        .filter(|_| matches!(shape, Shape::Open(_) | Shape::Create));
    let path = opened.and_then(|descriptor| paths::of(descriptor as i32, &mut room));
    Thread::current().exit_with(Record::FileResult {
        site,
        result,
        path: Text(path.unwrap_or_default()),
    });
}

/// Returns the total length of an array of `iovec`.
fn vector_bytes(vector: usize, count: i32) -> Option<u64> {
    let count = usize::try_from(count)
        .ok()
        .filter(|count| *count <= libc::UIO_MAXIOV as usize)?;
    let parts = peek::slice(vector as *const libc::iovec, count)?;
    parts
        .iter()
        .try_fold(0_u64, |sum, part| sum.checked_add(part.iov_len as u64))
}

impl Shape {
    pub const READ: Self = Self::Transfer {
        writes: false,
        is_vector: false,
        has_offset: false,
    };
    pub const WRITE: Self = Self::Transfer {
        writes: true,
        is_vector: false,
        has_offset: false,
    };

    fn forget_paths(self, [first, second, ..]: Arguments) {
        match self {
            Self::Close => paths::forget(first as i32),
            Self::Replace => paths::forget(second as i32),
            Self::CloseOthers => paths::forget_all(),
            _ => {}
        }
    }
}
