//! Reads a thread's Python frames, for a sample or from another thread.
//!
//! The thread may have been stopped halfway through a call, or be another thread that wakes meanwhile. So no
//! pointer is trusted, nothing of Python's is called on one, and the heap is not used.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_knowledge::ownership::Owner;

use super::api::{Object, TYPE_OFFSET};
use super::layout::{Instruction, Layout, encode_into};
use super::{HAS_ENDED, INTERPRETER, Interpreter, field, line_table, qualified_names, stack};
use crate::hook::libraries::Library;
use crate::sources::shared::code::memory::Memory;

const MAX_THREADS: usize = 10_000;
const MAX_TEXT_CHARACTERS: usize = 1024;
/// The most that [`Sampled::describe`] adds.
pub const MAX_DESCRIPTION_BYTES: usize = 2 * 4 * MAX_TEXT_CHARACTERS;
const NEXT_THREAD_STATE: usize = 8;
/// In 3.11 each call of the evaluator keeps a record on the C stack, which leads to the one before.
const PREVIOUS_C_FRAME: usize = 16;
const IS_ENTRY_FRAME: usize = 68;
const BYTES_LEN: usize = 16;
const BYTES_DATA: usize = 32;

pub struct Sampled {
    interpreter: &'static Interpreter,
    /// The address of the interpreter's pointer to its first thread state.
    first_thread_state: usize,
    /// Where a thread state has its `pthread_t`.
    thread_id: usize,
    /// Where a `pthread_t` leads to the thread's id in the kernel.
    tid: Option<usize>,
    /// The code of the evaluator.
    pub evaluator: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct PythonFrame {
    frame: usize,
    code: usize,
    /// Tells its function from others, even from one that had the same code object's memory.
    pub key: u64,
    /// An address in the C stack's frame that runs it. Before 3.11 each has a call of the evaluator to itself.
    pub anchor: Option<usize>,
}

static SAMPLED: OnceLock<Sampled> = OnceLock::new();

/// Needs the GIL.
pub(super) unsafe fn prepare(interpreter: &'static Interpreter) -> Option<()> {
    const WANTS_SYMBOL: libc::c_int = 1;
    // SAFETY: the types are the functions' own, and each structure holds what is searched for in it.
    unsafe {
        let state = (interpreter.api.this_thread_state)();
        let is_own_id =
            |offset: &usize| field::<libc::pthread_t>(state, *offset) == libc::pthread_self();
        let evaluator = Library::GLOBAL.address(c"_PyEval_EvalFrameDefault")?;
        let (mut found, mut symbol) = (std::mem::zeroed(), std::ptr::null::<libc::Elf64_Sym>());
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
            first_thread_state: main.addr() + (0..16 << 10).step_by(8).find(is_first)?,
            tid: (64..1024).step_by(4).find(is_own_tid),
            thread_id: (0..208).step_by(8).find(is_own_id)?,
            evaluator: evaluator.addr()..evaluator.addr() + symbol.as_ref()?.st_size as usize,
        };
        SAMPLED.set(sampled).ok()
    }
}

/// `None` unless an interpreter is running.
pub fn get() -> Option<&'static Sampled> {
    // SAFETY: it only reads a flag.
    SAMPLED.get().filter(|it| {
        !HAS_ENDED.load(Relaxed) && unsafe { (it.interpreter.api.is_initialized)() } != 0
    })
}

pub fn is_library(file: &[u8]) -> bool {
    INTERPRETER
        .get()
        .is_some_and(|it| stack::owner_of(file, &it.standard_library) == Owner::Library)
}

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

    /// The calling thread must be one of the C library's.
    pub fn own_thread_state(&self) -> usize {
        // SAFETY: it only reads a thread-specific value.
        unsafe { (self.interpreter.api.this_thread_state)() }.addr()
    }

    pub fn thread_state_of(&self, pthread: usize, memory: &mut impl Memory) -> Option<usize> {
        let mut state = pointer(memory, self.first_thread_state, 0)?;
        for _ in 0..MAX_THREADS {
            // One that is yet to start may have its parent's id.
            if pointer(memory, state, self.thread_id) == Some(pthread)
                && self.top_frame(state, memory).is_some()
            {
                return Some(state);
            }
            state = pointer(memory, state, NEXT_THREAD_STATE)?;
        }
        None
    }

    pub fn thread_states(&self, memory: &mut impl Memory) -> Vec<usize> {
        let first = pointer(memory, self.first_thread_state, 0);
        std::iter::successors(first, |state| pointer(memory, *state, NEXT_THREAD_STATE))
            .take(MAX_THREADS)
            .collect()
    }

    /// The tid and the state of each thread that is in some frame.
    pub fn threads(&self, memory: &mut impl Memory) -> Vec<(u32, usize)> {
        let states = self.thread_states(memory).into_iter();
        let with_tid = |state| {
            let pthread =
                self.top_frame(state, memory)
                    .and(pointer(memory, state, self.thread_id))?;
            Some((integer(memory, pthread, self.tid?)? as u32, state))
        };
        states.filter_map(with_tid).collect()
    }

    /// How many frames run `code`, on all threads together; `None` if a stack is too deep to tell.
    pub fn count_frames_of(&self, code: Object, memory: &mut impl Memory) -> Option<usize> {
        let (states, mut frames) = (self.thread_states(memory), Vec::with_capacity(4096));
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

    fn top_frame(&self, state: usize, memory: &mut impl Memory) -> Option<usize> {
        self.layout()
            .path_to_top_frame
            .iter()
            .try_fold(state, |base, offset| pointer(memory, base, *offset))
    }

    /// Adds the frames, innermost first, within the capacity of `frames`. Returns whether they all fitted.
    pub fn frames(
        &self,
        state: usize,
        memory: &mut impl Memory,
        frames: &mut Vec<PythonFrame>,
    ) -> bool {
        let Layout {
            minor,
            frame: layout,
            path_to_top_frame,
            ..
        } = self.layout();
        let mut c_frame = (*minor == 11)
            .then(|| pointer(memory, state, path_to_top_frame[0]))
            .flatten();
        let (mut next, mut anchored) = (self.top_frame(state, memory), 0);
        let mut milestone = 0;
        for step in 1..=2 * frames.capacity() {
            let Some(frame) = next.filter(|_| frames.len() < frames.capacity()) else {
                break;
            };
            // As the evaluator is entered, its top frame is what lay on the stack, which may lead in a circle.
            if frame == milestone {
                frames.clear();
                return true;
            }
            milestone = if step.is_power_of_two() {
                frame
            } else {
                milestone
            };
            let mut byte = |offset| {
                memory
                    .bytes(frame.wrapping_add(offset))
                    .map_or(0, u8::from_ne_bytes)
            };
            // From 3.12 a frame on the C stack marks each call of the evaluator.
            let is_marker = layout.owner.is_some_and(|owner| byte(owner) >= 3);
            let anchor = if c_frame.is_some() && byte(IS_ENTRY_FRAME) != 0 {
                c_frame
            } else {
                None
            };
            frames.extend((!is_marker).then(|| self.frame(frame, memory)).flatten());
            if let Some(anchor) = anchor.or(is_marker.then_some(frame)) {
                frames[anchored..]
                    .iter_mut()
                    .for_each(|frame| frame.anchor = Some(anchor));
                anchored = frames.len();
                c_frame = c_frame.and_then(|c_frame| pointer(memory, c_frame, PREVIOUS_C_FRAME));
            }
            next = pointer(memory, frame, layout.previous);
        }
        next.is_none()
    }

    fn frame(&self, frame: usize, memory: &mut impl Memory) -> Option<PythonFrame> {
        let layout = self.layout();
        // From 3.14 the low bits of the reference are a tag.
        let code = pointer(memory, frame, layout.frame.code)? & !3;
        pointer(memory, code, TYPE_OFFSET)
            .filter(|kind| *kind == self.interpreter.api.code_type)?;
        // The interpreter's own shims have no line.
        let line = integer(memory, code, layout.code.first_line).filter(|line| *line > 0)?;
        let parts = [layout.code.file, layout.code.name, layout.code_line_table()]
            .map(|at| pointer(memory, code, at));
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

    /// Adds the function's name and then its file to `text`. Returns the name's length, and the first line.
    pub fn describe(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
        text: &mut Vec<u8>,
    ) -> Option<(usize, u32)> {
        let (layout, start) = (&self.layout().code, text.len());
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

    fn copy_qualified_name(
        &self,
        code: usize,
        memory: &mut impl Memory,
        text: &mut Vec<u8>,
    ) -> Option<()> {
        let slot = qualified_names::slot()?;
        let slots = pointer(memory, code, self.layout().code.extra)?;
        memory.word(slots).filter(|count| slot < *count)?;
        let name = pointer(memory, slots, 8 * (1 + slot))?;
        let (start, len) = (pointer(memory, name, 0)?, pointer(memory, name, 8)?);
        let end = text.len();
        text.resize(end + len.min(MAX_TEXT_CHARACTERS), 0);
        memory.read(start, &mut text[end..])
    }

    fn copy_text(&self, object: usize, memory: &mut impl Memory, text: &mut Vec<u8>) -> Option<()> {
        pointer(memory, object, TYPE_OFFSET)
            .filter(|kind| *kind == self.interpreter.api.text_type)?;
        let (data, width, len) = self.layout().characters(object, memory)?;
        let mut bytes = [0; 4 * MAX_TEXT_CHARACTERS];
        let bytes = bytes
            .get_mut(..width * len.min(MAX_TEXT_CHARACTERS))
            .filter(|_| width > 0)?;
        memory.read(data, bytes)?;
        let point = |unit: &[u8]| {
            unit.iter()
                .rev()
                .fold(0, |point, byte| point << 8 | u32::from(*byte))
        };
        encode_into(bytes.chunks(width).map(point), text);
        Some(())
    }

    pub fn instruction_offset(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
    ) -> Option<usize> {
        let PythonFrame { frame, code, .. } = frame;
        Some(match self.layout().frame.instruction {
            Instruction::Index { offset, bytes } => {
                usize::try_from(integer(memory, frame, offset)?).ok()? * bytes as usize
            }
            Instruction::Pointer { offset, bytecode } => {
                pointer(memory, frame, offset)?.checked_sub(code + bytecode)?
            }
        })
    }

    /// The line that the frame has reached. Its table is copied to `scratch`, and must fit there.
    pub fn line(
        &self,
        frame: PythonFrame,
        memory: &mut impl Memory,
        scratch: &mut Vec<u8>,
    ) -> Option<u32> {
        let (layout, code, offset) = (
            self.layout(),
            frame.code,
            self.instruction_offset(frame, memory)?,
        );
        let table = pointer(memory, code, layout.code_line_table())?;
        scratch.resize(
            pointer(memory, table, BYTES_LEN)?.min(scratch.capacity()),
            0,
        );
        memory.read(table + BYTES_DATA, scratch)?;
        let delta = line_table::lines_from_start(layout.minor, scratch, offset)?;
        integer(memory, code, layout.code.first_line)?
            .checked_add(delta)?
            .try_into()
            .ok()
    }
}
