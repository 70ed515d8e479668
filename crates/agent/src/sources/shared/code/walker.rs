//! Walks a stack by the modules' unwind tables, so it needs no frame pointers. A walk is safe in a
//! signal handler, and sees the stack as it would be if no function were patched.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::memory::Memory;
use super::modules::Modules;
use crate::arch::frames::{self, UnwindCache};
use crate::arch::{Registers, Step};
use crate::sources::native::{self, real_return_address};

/// The address of the C library's code that a signal handler returns to, or 0 until that is known.
pub static SIGNAL_RETURN: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub struct NativeFrame {
    /// An address inside the instruction that the frame is at. For a caller, that is its call.
    pub address: usize,
    pub stack_pointer: usize,
    /// Whether this is the kernel's frame, between a signal handler and what it interrupted.
    pub is_signal: bool,
}

/// A walker caches the unwind rules of recent addresses, so each thread that walks has its own.
#[derive(Default)]
pub struct Walker(UnwindCache);

impl Walker {
    /// Visits the frames, innermost first. It returns whether it reached the start of the thread.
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
            let instruction = real_return_address(registers.instruction);
            is_caller |= std::mem::replace(&mut registers.instruction, instruction) != instruction;
            let is_signal =
                instruction.wrapping_sub(SIGNAL_RETURN.load(Relaxed)) < frames::SIGNAL_RETURN_BYTES;
            // A return address may already belong to the next line or function. The byte before it
            // is part of the call.
            let address = instruction.wrapping_sub(is_caller.into());
            if visit(NativeFrame {
                address,
                stack_pointer: registers.stack,
                is_signal,
            })
            .is_break()
            {
                return false;
            }
            let step = if is_signal {
                frames::registers_in_context(registers.stack, |at| memory.word(at))
                    .map_or(Step::Failed, Step::Caller)
            } else {
                self.step(modules, memory, registers, is_caller)
            };
            match step {
                Step::Caller(next) => registers = next,
                Step::Root => return modules.at(address).is_some(),
                Step::NeedsFramePointer | Step::Failed => return false,
            }
            is_caller = !is_signal;
        }
    }

    fn step(
        &mut self,
        modules: &Modules,
        memory: &mut impl Memory,
        registers: Registers,
        is_caller: bool,
    ) -> Step {
        // Generated code has no tables, but a stub among it has no frame either.
        if !is_caller
            && modules.at(registers.instruction).is_none()
            && let Some(caller) = frames::leave_frameless(registers, |at| memory.word(at))
            && is_return_address(caller.instruction, modules, memory)
        {
            return Step::Caller(caller);
        }
        match modules
            .unwinder
            .step(&mut self.0, registers, is_caller, |at| memory.word(at))
        {
            Step::NeedsFramePointer => match find_frame_pointer(registers, modules, memory) {
                None => Step::Failed,
                frame => self.step(modules, memory, Registers { frame, ..registers }, is_caller),
            },
            step => step,
        }
    }
}

/// Whether a word of the stack points just past a call, or to where a signal handler returns.
fn is_return_address(word: usize, modules: &Modules, memory: &mut impl Memory) -> bool {
    let address = real_return_address(word);
    modules.at(address).is_some()
        && (address == SIGNAL_RETURN.load(Relaxed)
            || memory
                .bytes(address - frames::CALL_BYTES)
                .is_some_and(frames::ends_with_call))
}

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
    frames::find_frame_pointer(registers.stack, &prologue, |slot| {
        memory
            .word(slot)
            .is_some_and(|word| is_return_address(word, modules, memory))
    })
}
