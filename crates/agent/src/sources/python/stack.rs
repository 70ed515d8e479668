//! Walks the calling thread's own frames, and finds the user's line among them.
//!
//! This works without the GIL, which torch releases around every operator: while a thread is in C code its
//! frames stand still, and they keep their code objects alive.

use std::borrow::Cow;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::api::Object;
use super::layout::Instruction;
use super::{Interpreter, field};

/// Borrows from a frame, so it must not outlive the call that the program is in.
#[derive(Default)]
pub struct Line<'a> {
    pub file: Cow<'a, [u8]>,
    pub line: u32,
    pub owner: Owner,
}

/// Whose code a file holds, from the least worth blaming to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    #[default]
    Library,
    /// `<string>` under `python -c`: the user's command, or code that a library made.
    Unclear,
    User,
}

/// The interpreter was started with `-c`.
pub static RUNS_COMMAND: AtomicBool = AtomicBool::new(false);

/// Whether the file only passes markers on.
pub fn is_own_package(file: &[u8]) -> bool {
    let files = [
        "/lanescope/_markers.py",
        "/rocprofsys/__init__.py",
        "/rocprofsys/_agent.py",
        "/rocprofsys/_script.py",
        "/rocprofsys/profiler.py",
        "/rocprofsys/user.py",
        "/roctx/__init__.py",
        "/roctx/context_decorators.py",
        "/roctx/libpyroctx.py",
        "/scorep/__init__.py",
        "/scorep/_measurement.py",
        "/scorep/_script.py",
        "/scorep/instrumenter.py",
        "/scorep/scorep_bindings.py",
        "/scorep/user.py",
    ];
    files.iter().any(|own| file.ends_with(own.as_bytes()))
}

pub fn owner_of(file: &[u8], standard_library: &[u8]) -> Owner {
    static COMPILER_CACHE: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
        std::env::var_os("TORCHINDUCTOR_CACHE_DIR")
            .map(OsStringExt::into_vec)
            .filter(|path| !path.is_empty())
    });
    let contains = |part: &[u8]| memchr::memmem::find(file, part).is_some();
    if file == b"<string>" && RUNS_COMMAND.load(Relaxed) {
        Owner::Unclear
    } else if file.starts_with(b"<") {
        let typed_in: [&[u8]; 3] = [b"<stdin", b"<python-input", b"<ipython-input"];
        if typed_in.iter().any(|start| file.starts_with(start)) {
            Owner::User
        } else {
            Owner::Library
        }
    } else if contains(b"/site-packages/")
        || contains(b"/dist-packages/")
        || contains(b"/torchinductor_")
        || file.starts_with(standard_library)
        || COMPILER_CACHE
            .as_ref()
            .is_some_and(|cache| file.starts_with(cache))
        || is_own_package(file)
    {
        Owner::Library
    } else {
        Owner::User
    }
}

/// A stack has dozens of frames and a step has thousands of launches, so the answers are cached. A stale
/// hit would need a code object and its file name both to be reborn at their old addresses and length.
unsafe fn cached_owner(interpreter: &Interpreter, code: Object) -> Owner {
    static CACHE: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];
    let layout = interpreter.layout;
    // SAFETY: the caller passes a live code object.
    let (file, len) = unsafe {
        (
            field::<Object>(code, layout.code.file),
            layout.text_len(field(code, layout.code.file)),
        )
    };
    let mix = |hash: u64, value: usize| {
        (hash.rotate_left(29) ^ value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    let key = [code as usize, file as usize, len].into_iter().fold(0, mix);
    let entry = &CACHE[(key >> 52) as usize];
    match entry.load(Relaxed) ^ (key & !3) {
        1 => Owner::Library,
        2 => Owner::Unclear,
        3 => Owner::User,
        _ => {
            // SAFETY: a code object's file name is a `str`.
            let owner = owner_of(&unsafe { layout.text(file) }, &interpreter.standard_library);
            entry.store(key & !3 | (owner as u64 + 1), Relaxed);
            owner
        }
    }
}

/// A frame of the calling thread. It must not outlive the call that the program is in.
#[derive(Clone, Copy)]
pub struct OwnFrame {
    pub address: Object,
    pub code: Object,
}

/// The frames that run Python code, innermost first. The interpreter's own shims are left out.
pub fn own_frames(Interpreter { api, layout, .. }: &Interpreter) -> impl Iterator<Item = OwnFrame> {
    let non_null = |pointer: Object| Some(pointer).filter(|pointer| !pointer.is_null());
    // SAFETY: the frames are this thread's own. Other threads' states are freed once finalisation begins,
    // which is also when `is_initialized` turns false.
    unsafe {
        let state = non_null((api.this_thread_state)()).filter(|_| (api.is_initialized)() != 0);
        let follow = |base, offset: &usize| non_null(field(base, *offset));
        let top = state.and_then(|state| layout.path_to_top_frame.iter().try_fold(state, follow));
        let addresses = std::iter::successors(top, move |frame| {
            non_null(field(*frame, layout.frame.previous))
        });
        addresses.filter_map(move |address| {
            if layout
                .frame
                .owner
                .is_some_and(|owner| field::<u8>(address, owner) >= 3)
            {
                return None;
            }
            // From 3.14 the low bits of the reference are a tag.
            let code = non_null(
                field::<Object>(address, layout.frame.code).map_addr(|address| address & !3),
            )?;
            let has_line =
                api.has_type(code, api.code_type) && field::<i32>(code, layout.code.first_line) > 0;
            has_line.then_some(OwnFrame { address, code })
        })
    }
}

/// The innermost frame among those most worth blaming.
pub fn innermost(interpreter: &Interpreter) -> Option<Line<'static>> {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: the frames are this thread's own, and keep their code objects alive.
    unsafe {
        let mut best: Option<(OwnFrame, Owner)> = None;
        for frame in own_frames(interpreter) {
            let owner = cached_owner(interpreter, frame.code);
            if best.is_none_or(|(_, best)| owner > best) {
                best = Some((frame, owner));
            }
            if owner == Owner::User {
                break;
            }
        }
        let (
            OwnFrame {
                address: frame,
                code,
            },
            owner,
        ) = best?;
        let address = match layout.frame.instruction {
            Instruction::Index { offset, bytes } => field::<i32>(frame, offset) * bytes,
            Instruction::Pointer { offset, bytecode } => {
                field::<usize>(frame, offset).wrapping_sub(code as usize + bytecode) as i32
            }
        };
        let line = (api.address_to_line)(code, address)
            .max(field(code, layout.code.first_line))
            .max(0) as u32;
        Some(Line {
            file: layout.text(field(code, layout.code.file)),
            line,
            owner,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_files_are_worth_blaming() {
        for (file, owner) in [
            ("/home/ada/train.py", Owner::User),
            ("<stdin>", Owner::User),
            ("/usr/lib/python3.12-tools/run.py", Owner::User),
            ("<string>", Owner::Library),
            ("<eval_with_key>.3", Owner::Library),
            ("<frozen runpy>", Owner::Library),
            ("/usr/lib/python3.12/threading.py", Owner::Library),
            (
                "/home/ada/venv/lib/python3.12/site-packages/torch/optim/adam.py",
                Owner::Library,
            ),
            (
                "/usr/lib/python3/dist-packages/numpy/core.py",
                Owner::Library,
            ),
            ("/tmp/torchinductor_ada/xy/cxy.py", Owner::Library),
        ] {
            assert_eq!(
                owner_of(file.as_bytes(), b"/usr/lib/python3.12/"),
                owner,
                "{file}"
            );
        }
    }
}
