//! Reads a thread's Python frames, for a sample or from another thread.
//!
//! The thread may have been stopped halfway through a call, or be another thread that wakes
//! meanwhile. So no pointer is trusted, nothing of Python's is called on one, and the heap is not
//! used.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_knowledge::ownership::Owner;

use super::api::Object;
use super::layout::{Instruction, Layout, TYPE_OFFSET};
use super::qualified_names::StoredName;
use super::text::{Characters, encode_into};
use super::{HAS_ENDED, INTERPRETER, Interpreter, field, line_table, qualified_names, stack};
use crate::hook::libraries::Library;
use crate::sources::shared::code::memory::Memory;

const MAX_THREADS: usize = 10_000;
const MAX_TEXT_CHARACTERS: usize = 1024;
/// The most bytes that [`Sampled::describe`] appends.
pub const MAX_DESCRIPTION_BYTES: usize = 2 * 4 * MAX_TEXT_CHARACTERS;

/// A reader of any thread's Python frames.
pub struct Sampled {
    interpreter: &'static Interpreter,
    /// The address of the interpreter's pointer to its first thread state.
    first_thread_state: usize,
    /// The offset of a thread's id in the kernel, within the structure that a `pthread_t` points
    /// to.
    tid: Option<usize>,
    /// The addresses of the evaluator's machine code.
    pub evaluator: Range<usize>,
}

/// A Python frame as it was when read. Its addresses may since have gone stale.
#[derive(Clone, Copy)]
pub struct PythonFrame {
    frame: usize,
    code: usize,
    /// A hash that tells the frame's function from others, even from one that had the same code
    /// object's memory.
    pub key: u64,
    /// An address in the frame on the C stack that runs this one. It is `None` before 3.11, where
    /// each Python frame has a call of the evaluator to itself.
    pub anchor: Option<usize>,
}

static SAMPLED: OnceLock<Sampled> = OnceLock::new();

/// Makes the reader, or returns `None` if this build of Python is not as expected.
///
/// Two offsets are found by searching a structure for a value that the API gives, because neither
/// structure is fixed within a minor version: the interpreter's state, and the C library's thread.
///
/// # Safety
/// The caller must hold the GIL.
pub(super) unsafe fn prepare(interpreter: &'static Interpreter) -> Option<()> {
    /// `RTLD_DL_SYMENT`.
    const WANTS_SYMBOL: libc::c_int = 1;
    const INTERPRETER_BYTES_TO_SEARCH: usize = 16 << 10;
    const PTHREAD_BYTES_TO_SEARCH: Range<usize> = 64..1024;
    // SAFETY: the types are the functions' own, and each structure holds what is searched for in
    // it.
    unsafe {
        let state = (interpreter.api.this_thread_state)();
        if field::<libc::pthread_t>(state, interpreter.layout.thread.pthread)
            != libc::pthread_self()
        {
            return None;
        }
        let evaluator = Library::GLOBAL.address(c"_PyEval_EvalFrameDefault")?;
        let mut found = std::mem::zeroed();
        let mut symbol = std::ptr::null::<libc::Elf64_Sym>();
        libc::dladdr1(
            evaluator,
            &mut found,
            (&raw mut symbol).cast(),
            WANTS_SYMBOL,
        );
        let first_of: unsafe extern "C" fn(Object) -> Object =
            Library::GLOBAL.symbol(c"PyInterpreterState_ThreadHead")?;
        let main = (interpreter.api.main_interpreter)();
        let is_first = |offset: &usize| field::<Object>(main, *offset) == first_of(main);
        let is_own_tid = |offset: &usize| {
            field::<i32>(libc::pthread_self() as Object, *offset)
                == rustix::thread::gettid().as_raw_pid()
        };
        let sampled = Sampled {
            interpreter,
            first_thread_state: main.addr()
                + (0..INTERPRETER_BYTES_TO_SEARCH).step_by(8).find(is_first)?,
            tid: PTHREAD_BYTES_TO_SEARCH.step_by(4).find(is_own_tid),
            evaluator: evaluator.addr()..evaluator.addr() + symbol.as_ref()?.st_size as usize,
        };
        // The first answer reads the environment, which a signal handler must not do.
        is_library(b"");
        SAMPLED.set(sampled).ok()
    }
}

/// Returns the reader while an interpreter is running.
pub fn get() -> Option<&'static Sampled> {
    SAMPLED.get().filter(|reader| {
        // SAFETY: `Py_IsInitialized` only reads a flag.
        !HAS_ENDED.load(Relaxed) && unsafe { (reader.interpreter.api.is_initialized)() } != 0
    })
}

/// Whether the file is not the user's own. This is safe in a signal handler once [`get`] gives a
/// reader.
pub fn is_library(file: &[u8]) -> bool {
    INTERPRETER.get().is_some_and(|interpreter| {
        stack::owner_of(file, &interpreter.standard_library) == Owner::Library
    })
}

/// Reads the pointer at `offset` from `base`, unless it is null or unreadable.
fn pointer(memory: &mut impl Memory, base: usize, offset: usize) -> Option<usize> {
    memory
        .word(base.wrapping_add(offset))
        .filter(|pointer| *pointer != 0)
}

fn integer(memory: &mut impl Memory, base: usize, offset: usize) -> Option<i32> {
    memory
        .bytes(base.wrapping_add(offset))
        .map(i32::from_ne_bytes)
}

impl Sampled {
    fn layout(&self) -> &'static Layout {
        self.interpreter.layout
    }

    /// Returns the address of the calling thread's state, or 0. The thread must have been started
    /// by the C library.
    pub fn own_thread_state(&self) -> usize {
        // SAFETY: it only reads a thread-specific value.
        unsafe { (self.interpreter.api.this_thread_state)() }.addr()
    }

    /// Finds the state of the thread with this `pthread_t`, if it is in some Python frame.
    pub fn thread_state_of(&self, pthread: usize, memory: &mut impl Memory) -> Option<usize> {
        let mut state = pointer(memory, self.first_thread_state, 0)?;
        for _ in 0..MAX_THREADS {
            // The state of a thread that is yet to start may have its parent's id, but it has no
            // frame.
            if pointer(memory, state, self.layout().thread.pthread) == Some(pthread)
                && self.top_frame(state, memory).is_some()
            {
                return Some(state);
            }
            state = pointer(memory, state, self.layout().thread.next)?;
        }
        None
    }

    fn thread_states(&self, memory: &mut impl Memory) -> Vec<usize> {
        let first = self.newest_thread_state(memory);
        std::iter::successors(first, |state| {
            pointer(memory, *state, self.layout().thread.next)
        })
        .take(MAX_THREADS)
        .collect()
    }

    /// Returns the tid and the state of each thread that is in some Python frame.
    pub fn threads(&self, memory: &mut impl Memory) -> Vec<(u32, usize)> {
        let states = self.thread_states(memory).into_iter();
        let with_tid = |state| {
            let pthread = self.top_frame(state, memory).and(pointer(
                memory,
                state,
                self.layout().thread.pthread,
            ))?;
            Some((integer(memory, pthread, self.tid?)? as u32, state))
        };
        states.filter_map(with_tid).collect()
    }

    /// Counts the frames that run `code`, on all threads together. Returns `None` if a stack is too
    /// deep to tell.
    pub fn count_frames_of(&self, code: Object, memory: &mut impl Memory) -> Option<usize> {
        let states = self.thread_states(memory);
        let mut frames = Vec::with_capacity(4096);
        let is_whole = states
            .into_iter()
            .all(|state| self.frames(state, memory, &mut frames));
        is_whole.then(|| {
            frames
                .iter()
                .filter(|frame| frame.code == code.addr())
                .count()
        })
    }

    /// Returns the state of the thread that started last.
    pub fn newest_thread_state(&self, memory: &mut impl Memory) -> Option<usize> {
        pointer(memory, self.first_thread_state, 0)
    }

    /// Returns the address of the frame that called the one at `frame`.
    pub fn caller_of(&self, frame: usize, memory: &mut impl Memory) -> Option<usize> {
        pointer(memory, frame, self.layout().frame.previous)
    }

    /// Returns the address of the code that the frame at `frame` runs, unless that is a shim.
    pub fn code_of(&self, frame: usize, memory: &mut impl Memory) -> Option<usize> {
        let layout = &self.layout().frame;
        let code = pointer(memory, frame, layout.code)? & !layout.code_tag_mask;
        (!self.is_shim(frame, memory)).then_some(code)
    }

    fn is_shim(&self, frame: usize, memory: &mut impl Memory) -> bool {
        self.layout().frame.owner.is_some_and(|owner| {
            let byte = memory.bytes(frame.wrapping_add(owner.offset));
            byte.is_some_and(|[byte]| byte >= owner.first_shim)
        })
    }

    /// Returns the address of a thread's innermost frame.
    pub fn top_frame(&self, state: usize, memory: &mut impl Memory) -> Option<usize> {
        self.layout()
            .thread
            .path_to_top_frame
            .iter()
            .try_fold(state, |base, offset| pointer(memory, base, *offset))
    }

    /// Appends a thread's frames, innermost first, within the capacity of `frames`. Returns whether
    /// they all fitted.
    ///
    /// One call of the evaluator may run several Python frames. When the walk reaches the end of
    /// such a group, each frame in it is anchored to that call's place on the C stack.
    pub fn frames(
        &self,
        state: usize,
        memory: &mut impl Memory,
        frames: &mut Vec<PythonFrame>,
    ) -> bool {
        let Layout {
            frame: layout,
            thread,
            ..
        } = self.layout();
        let mut c_frame = thread
            .c_frames
            .and_then(|c_frames| pointer(memory, state, c_frames.innermost));
        let mut next = self.top_frame(state, memory);
        let mut anchored = 0;
        // Brent's algorithm finds a cycle by comparing each frame with the one at the last power of
        // two.
        let mut milestone = 0;
        for step in 1..=2 * frames.capacity() {
            let Some(frame) = next.filter(|_| frames.len() < frames.capacity()) else {
                break;
            };
            // As the evaluator is entered, its top frame is what lay on the stack, which may lead
            // in a circle.
            if frame == milestone {
                frames.clear();
                return true;
            }
            milestone = if step.is_power_of_two() {
                frame
            } else {
                milestone
            };
            // From 3.12 a shim on the C stack marks each call of the evaluator.
            let is_shim = self.is_shim(frame, memory);
            let mut byte = |offset| {
                memory
                    .bytes(frame.wrapping_add(offset))
                    .map_or(0, u8::from_ne_bytes)
            };
            let anchor = c_frame.filter(|_| {
                thread
                    .c_frames
                    .is_some_and(|c_frames| byte(c_frames.is_entry) != 0)
            });
            frames.extend(self.frame(frame, memory));
            if let Some(anchor) = anchor.or(is_shim.then_some(frame)) {
                frames[anchored..]
                    .iter_mut()
                    .for_each(|frame| frame.anchor = Some(anchor));
                anchored = frames.len();
                c_frame =
                    c_frame.and_then(|c_frame| pointer(memory, c_frame, thread.c_frames?.previous));
            }
            next = pointer(memory, frame, layout.previous);
        }
        next.is_none()
    }

    /// Reads the frame at this address, unless it runs no Python code.
    pub fn frame(&self, frame: usize, memory: &mut impl Memory) -> Option<PythonFrame> {
        let layout = self.layout();
        let code = self.code_of(frame, memory)?;
        pointer(memory, code, TYPE_OFFSET)
            .filter(|kind| *kind == self.interpreter.api.code_type)?;
        // The interpreter's own shims have no line.
        let line = integer(memory, code, layout.code.first_line).filter(|line| *line > 0)?;
        let parts = [layout.code.file, layout.code.name, layout.code.line_table]
            .map(|offset| pointer(memory, code, offset));
        let mix = |hash: u64, value: usize| {
            (hash.rotate_left(29) ^ value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let key = [code, line as usize]
            .into_iter()
            .chain(parts.into_iter().flatten())
            .fold(0, mix);
        Some(PythonFrame {
            frame,
            code,
            key,
            anchor: (layout.minor >= 11).then_some(usize::MAX),
        })
    }

    /// Appends the function's name and then its file to `text`. Returns the name's length, and the
    /// function's first line.
    pub fn describe(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
        text: &mut Vec<u8>,
    ) -> Option<(usize, u32)> {
        let layout = &self.layout().code;
        let start = text.len();
        if self.copy_qualified_name(frame.code, memory, text).is_none() {
            text.truncate(start);
            self.copy_text(pointer(memory, frame.code, layout.name)?, memory, text)?;
        }
        let name_len = text.len() - start;
        self.copy_text(pointer(memory, frame.code, layout.file)?, memory, text)?;
        Some((
            name_len,
            integer(memory, frame.code, layout.first_line)? as u32,
        ))
    }

    /// Whether the frame's code object has not been freed, as its count of references tells. In
    /// freed memory that word is 0, or else the allocator's link to another free block.
    pub fn has_live_code(&self, frame: PythonFrame, memory: &mut impl Memory) -> bool {
        /// No heap lies this low.
        const MAX_REFERENCES: usize = 4 << 20;
        (memory.word(frame.code)).is_some_and(|count| (1..MAX_REFERENCES).contains(&count))
    }

    fn copy_qualified_name(
        &self,
        code: usize,
        memory: &mut impl Memory,
        text: &mut Vec<u8>,
    ) -> Option<()> {
        let slot = qualified_names::slot()?;
        let slots = pointer(memory, code, self.layout().code.extra)?;
        memory.word(slots).filter(|count| slot < *count)?;
        let name = pointer(memory, slots, size_of::<usize>() * (1 + slot))?;
        let start = pointer(memory, name, offset_of!(StoredName, start))?;
        let len = pointer(memory, name, offset_of!(StoredName, len))?;
        let end = text.len();
        text.resize(end + len.min(MAX_TEXT_CHARACTERS), 0);
        memory.read(start, &mut text[end..])
    }

    fn copy_text(&self, object: usize, memory: &mut impl Memory, text: &mut Vec<u8>) -> Option<()> {
        pointer(memory, object, TYPE_OFFSET)
            .filter(|kind| *kind == self.interpreter.api.text_type)?;
        let Characters {
            address,
            width,
            count,
        } = self.layout().characters(object, memory)?;
        let mut bytes = [0; 4 * MAX_TEXT_CHARACTERS];
        let bytes = bytes
            .get_mut(..width * count.min(MAX_TEXT_CHARACTERS))
            .filter(|_| width > 0)?;
        memory.read(address, bytes)?;
        let point = |unit: &[u8]| {
            unit.iter()
                .rev()
                .fold(0, |point, byte| point << 8 | u32::from(*byte))
        };
        encode_into(bytes.chunks(width).map(point), text);
        Some(())
    }

    /// Returns how many bytes into its bytecode the frame has got.
    pub fn instruction_offset(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
    ) -> Option<usize> {
        let PythonFrame { frame, code, .. } = frame;
        Some(match self.layout().frame.instruction {
            Instruction::Index { offset, unit_bytes } => {
                usize::try_from(integer(memory, frame, offset)?).ok()? * unit_bytes as usize
            }
            Instruction::Pointer { offset, bytecode } => {
                pointer(memory, frame, offset)?.checked_sub(code + bytecode)?
            }
        })
    }

    /// Returns the line that the frame has reached. Its table of lines is copied to `scratch`, and
    /// must fit that vector's capacity.
    pub fn line(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
        scratch: &mut Vec<u8>,
    ) -> Option<u32> {
        let layout = self.layout();
        let code = frame.code;
        let offset = self.instruction_offset(frame, memory)?;
        let table = pointer(memory, code, layout.code.line_table)?;
        scratch.resize(
            pointer(memory, table, layout.object.len)?.min(scratch.capacity()),
            0,
        );
        memory.read(table + layout.object.bytes_data, scratch)?;
        let delta = line_table::lines_from_start(layout.minor, scratch, offset)?;
        integer(memory, code, layout.code.first_line)?
            .checked_add(delta)?
            .try_into()
            .ok()
    }
}
