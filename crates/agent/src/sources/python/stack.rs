//! Walks the calling thread's own frames, and finds the user's line among them.
//!
//! This works without the GIL, which torch releases around every operator: while a thread is in C
//! code its frames stand still, and they keep their code objects alive.

use std::borrow::Cow;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use lanescope_knowledge::ownership::{GENERATED_CODE_VARIABLE, Owner, PythonSetup};

use super::api::Object;
use super::layout::Instruction;
use super::{Interpreter, field};
use crate::core::life_cycle;

/// A line of Python. It borrows from a frame, so it must not outlive the call that the program is
/// in.
#[derive(Default)]
pub struct Line<'a> {
    pub file: Cow<'a, [u8]>,
    pub line: u32,
    pub owner: Owner,
}

/// Whether the interpreter was started with `-c`.
pub static RUNS_COMMAND: AtomicBool = AtomicBool::new(false);

/// Whether the file only passes markers on to the agent, so that its calls are not worth recording.
pub fn is_own_package(file: &[u8]) -> bool {
    let session = life_cycle::session();
    let mut hidden = session
        .iter()
        .flat_map(|session| &session.settings.customization.hidden_python_files);
    file.ends_with(b"/lanescope/_markers.py")
        || file.ends_with(b"/lanescope/_find_agent.py")
        || hidden.any(|end| file.ends_with(end.as_bytes()))
}

/// Says whose code a file holds. `standard_library` is the folder of this interpreter's.
pub fn owner_of(file: &[u8], standard_library: &[u8]) -> Owner {
    static GENERATED_CODE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        std::env::var_os(GENERATED_CODE_VARIABLE)
            .unwrap_or_default()
            .into_vec()
    });
    let setup = PythonSetup {
        library_folders: &[standard_library, &GENERATED_CODE],
        runs_command: RUNS_COMMAND.load(Relaxed),
    };
    match setup.owner_of(file) {
        Owner::User if is_own_package(file) => Owner::Library,
        owner => owner,
    }
}

/// Returns whose file `code` is from.
///
/// A stack has dozens of frames and a step has thousands of launches, so the answers are cached. An
/// entry is a hash of the code, with the owner plus one in its low two bits. A stale hit would need
/// a code object and its file name both to be reborn at their old addresses and length.
///
/// # Safety
/// `code` must be a live code object.
unsafe fn cached_owner(interpreter: &Interpreter, code: Object) -> Owner {
    static CACHE: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];
    let layout = interpreter.layout;
    // SAFETY: `code` is a code object, and its file name is a `str`.
    let (file, len) = unsafe {
        let file: Object = field(code, layout.code.file);
        (file, layout.text_len(file))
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

/// Iterates over the calling thread's frames that run Python code, innermost first. The
/// interpreter's own shims are left out.
pub fn own_frames(Interpreter { api, layout, .. }: &Interpreter) -> impl Iterator<Item = OwnFrame> {
    let non_null = |pointer: Object| Some(pointer).filter(|pointer| !pointer.is_null());
    // SAFETY: the frames are this thread's own. Other threads' states are freed once finalisation
    // begins, which is also when `is_initialized` turns false.
    unsafe {
        let state = non_null((api.this_thread_state)()).filter(|_| (api.is_initialized)() != 0);
        let follow = |base, offset: &usize| non_null(field(base, *offset));
        let top = state.and_then(|state| {
            layout
                .thread
                .path_to_top_frame
                .iter()
                .try_fold(state, follow)
        });
        let addresses = std::iter::successors(top, move |frame| {
            non_null(field(*frame, layout.frame.previous))
        });
        addresses.filter_map(move |address| {
            if layout
                .frame
                .owner
                .is_some_and(|owner| field::<u8>(address, owner.offset) >= owner.first_shim)
            {
                return None;
            }
            let code = non_null(
                field::<Object>(address, layout.frame.code)
                    .map_addr(|address| address & !layout.frame.code_tag_mask),
            )?;
            let has_line =
                api.has_type(code, api.code_type) && field::<i32>(code, layout.code.first_line) > 0;
            has_line.then_some(OwnFrame { address, code })
        })
    }
}

/// Returns the line of the innermost frame among those most worth blaming.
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
            Instruction::Index { offset, unit_bytes } => field::<i32>(frame, offset) * unit_bytes,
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
