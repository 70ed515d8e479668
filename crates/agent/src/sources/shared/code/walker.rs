//! Walks a stack by the modules' unwind tables, so it needs no frame pointers. A walk is safe in a signal handler.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64};
use framehop::{FrameAddress, MustNotAllocateDuringUnwind, Unwinder as _};

use super::memory::Memory;
use super::modules::Modules;
use crate::arch::frames;
use crate::sources::native::{self, real_return_address};

/// The C library's code that a signal handler returns to, once that is known.
pub static SIGNAL_RETURN: AtomicUsize = AtomicUsize::new(0);
const SIGNAL_RETURN_BYTES: usize = 9;

/// Stands for a frame pointer that is not known. No memory lies there.
const NO_FRAME_POINTER: u64 = 1 << 62;
const MAX_SEARCHED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Registers {
    pub instruction: usize,
    pub stack: usize,
    /// The kernel does not tell a waiting thread's.
    pub frame: Option<usize>,
}

impl From<[usize; 3]> for Registers {
    fn from([instruction, stack, frame]: [usize; 3]) -> Self {
        Self {
            instruction,
            stack,
            frame: Some(frame),
        }
    }
}

impl Registers {
    /// Those that a signal interrupted, from its handler's context.
    pub fn saved_in(context: usize, memory: &mut impl Memory) -> Option<Self> {
        let [instruction, stack, frame] =
            frames::SAVED_REGISTERS.map(|at| memory.word(context.wrapping_add(at)));
        Some([instruction?, stack?, frame?].into())
    }
}

#[derive(Clone, Copy)]
pub struct NativeFrame {
    /// A byte of the instruction that it is at: for a caller, of the call.
    pub address: usize,
    pub stack_pointer: usize,
    /// The kernel's frame, between a signal handler and what it interrupted.
    pub is_signal: bool,
}

/// It remembers the rules of recent addresses, so each thread that walks has its own.
pub struct Walker(CacheX86_64<MustNotAllocateDuringUnwind>);

impl Default for Walker {
    fn default() -> Self {
        Self(CacheX86_64::new_in())
    }
}

impl Walker {
    /// Visits the frames, innermost first. Returns whether it came to the start of the thread.
    pub fn walk(
        &mut self,
        modules: &Modules,
        memory: &mut impl Memory,
        mut registers: Registers,
        mut visit: impl FnMut(NativeFrame) -> ControlFlow<()>,
    ) -> bool {
        let mut is_caller = false;
        loop {
            if !is_caller {
                (registers.instruction, registers.stack) =
                    native::as_unpatched(registers.instruction, registers.stack);
            }
            let real = real_return_address(registers.instruction);
            is_caller |= std::mem::replace(&mut registers.instruction, real) != real;
            let is_signal = real.wrapping_sub(SIGNAL_RETURN.load(Relaxed)) < SIGNAL_RETURN_BYTES;
            let address = real.wrapping_sub(is_caller.into());
            if visit(NativeFrame {
                address,
                stack_pointer: registers.stack,
                is_signal,
            })
            .is_break()
            {
                return false;
            }
            let next = match is_signal {
                true => Registers::saved_in(registers.stack, memory).map(Some),
                false => self.step(modules, memory, registers, is_caller),
            };
            match next {
                Some(Some(next)) => (registers, is_caller) = (next, !is_signal),
                end => return end.is_some() && modules.at(address).is_some(),
            }
        }
    }

    /// The caller's registers, if there is a caller. `None` if that cannot be told.
    fn step(
        &mut self,
        modules: &Modules,
        memory: &mut impl Memory,
        registers: Registers,
        is_caller: bool,
    ) -> Option<Option<Registers>> {
        let Registers {
            instruction,
            stack,
            frame,
        } = registers;
        // Generated code has no tables, but a stub among it has no frame either.
        if !is_caller
            && modules.at(instruction).is_none()
            && holds_return_address(stack, modules, memory)
        {
            return Some(Some(Registers {
                instruction: memory.word(stack)?,
                stack: stack + 8,
                frame,
            }));
        }
        let address = match is_caller {
            true => FrameAddress::from_return_address(instruction as u64)?,
            false => FrameAddress::from_instruction_pointer(instruction as u64),
        };
        let pointer = frame.map_or(NO_FRAME_POINTER, |frame| frame as u64);
        let mut next = UnwindRegsX86_64::new(instruction as u64, stack as u64, pointer);
        let mut read = |address| {
            memory
                .word(address as usize)
                .map(|word| word as u64)
                .ok_or(())
        };
        match modules
            .unwinder
            .unwind_frame(address, &mut next, &mut self.0, &mut read)
        {
            Ok(caller) => Some(caller.map(|instruction| {
                Registers {
                    instruction: instruction as usize,
                    stack: next.sp() as usize,
                    frame: Some(next.bp())
                        .filter(|frame| *frame != NO_FRAME_POINTER)
                        .map(|frame| frame as usize),
                }
            })),
            Err(framehop::Error::CouldNotReadStack(NO_FRAME_POINTER)) if frame.is_none() => {
                let frame = Some(find_frame_pointer(registers, modules, memory)?);
                self.step(modules, memory, Registers { frame, ..registers }, is_caller)
            }
            Err(_) => None,
        }
    }
}

fn holds_return_address(slot: usize, modules: &Modules, memory: &mut impl Memory) -> bool {
    let address = memory
        .word(slot)
        .map(real_return_address)
        .filter(|address| modules.at(*address).is_some());
    address.is_some_and(|address| {
        address == SIGNAL_RETURN.load(Relaxed)
            || memory
                .bytes(address - 7)
                .is_some_and(frames::ends_with_call)
    })
}

/// It points below the first return address past the function's locals, which may hold stale ones.
fn find_frame_pointer(
    registers: Registers,
    modules: &Modules,
    memory: &mut impl Memory,
) -> Option<usize> {
    let loaded = modules.at(registers.instruction)?;
    let start = loaded
        .tables
        .as_ref()?
        .function_start((registers.instruction - 1 - loaded.bias) as u64)?;
    let prologue: [u8; 64] = memory.bytes(start as usize + loaded.bias)?;
    let least = registers
        .stack
        .checked_add(frames::frame_bytes(&prologue))?
        .checked_next_multiple_of(16)?;
    (least..least.checked_add(MAX_SEARCHED_BYTES)?)
        .step_by(16)
        .find(|at| holds_return_address(at + 8, modules, memory))
}
