//! x86-64: how a frame is laid out, and how to get from one to its caller's.
//!
//! Memory is read through closures, since a stack may be another thread's, a copy, or damaged. All
//! but [`Unwinder::add_module`] and making a cache is safe in a signal handler.

use std::arch::asm;
use std::mem::offset_of;
use std::ops::Deref;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, MustNotAllocateDuringUnwind, Unwinder as _};

use crate::arch::{Registers, Step};

pub const CAN_UNWIND: bool = true;
/// The length of the C library's code that a signal handler returns to.
pub const SIGNAL_RETURN_BYTES: usize = 9;
/// [`ends_with_call`] looks at this many bytes, the length of the longest call that it knows.
pub const CALL_BYTES: usize = 7;

const WORD_BYTES: usize = size_of::<usize>();

/// Returns the registers at the place of the call.
#[inline(always)]
pub fn current_registers() -> Registers {
    let (instruction, stack, frame);
    // SAFETY: the instructions only read registers.
    unsafe {
        asm!(
            "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") instruction, out("rcx") stack, out("rdx") frame,
        );
    }
    Registers {
        instruction,
        stack,
        frame: Some(frame),
    }
}

/// Reads the registers that a signal interrupted from the `ucontext_t` at `context`.
pub fn registers_in_context(
    context: usize,
    mut read: impl FnMut(usize) -> Option<usize>,
) -> Option<Registers> {
    let first = context.wrapping_add(offset_of!(libc::ucontext_t, uc_mcontext.gregs));
    let mut register = |index: libc::c_int| read(first.wrapping_add(WORD_BYTES * index as usize));
    Some(Registers {
        instruction: register(libc::REG_RIP)?,
        stack: register(libc::REG_RSP)?,
        frame: Some(register(libc::REG_RBP)?),
    })
}

/// Names the registers of a perf event's sample, which come in the order of the kernel's numbers.
pub fn registers_in_sample([frame, stack, instruction]: [usize; 3]) -> Registers {
    Registers {
        instruction,
        stack,
        frame: Some(frame),
    }
}

/// The unwind tables of the loaded modules. `Section` holds the bytes of one table.
pub struct Unwinder<Section>(UnwinderX86_64<Section, MustNotAllocateDuringUnwind>);

/// Remembers the unwind rules of recent addresses.
pub struct UnwindCache(CacheX86_64<MustNotAllocateDuringUnwind>);

impl<Section: Deref<Target = [u8]>> Default for Unwinder<Section> {
    fn default() -> Self {
        Self(UnwinderX86_64::new())
    }
}

impl Default for UnwindCache {
    fn default() -> Self {
        Self(CacheX86_64::new_in())
    }
}

impl<Section: Deref<Target = [u8]>> Unwinder<Section> {
    pub fn add_module(&mut self, module: framehop::Module<Section>) {
        self.0.add_module(module);
    }

    /// Unwinds one frame. In a frame that `is_caller`, the instruction is a return address.
    #[inline]
    pub fn step(
        &self,
        cache: &mut UnwindCache,
        registers: Registers,
        is_caller: bool,
        mut read: impl FnMut(usize) -> Option<usize>,
    ) -> Step {
        /// Stands for a frame pointer that is not known. No memory lies there, so a rule that uses
        /// it fails with this very address.
        const UNKNOWN: u64 = 1 << 62;
        let instruction = registers.instruction as u64;
        let address = match FrameAddress::from_return_address(instruction) {
            _ if !is_caller => FrameAddress::from_instruction_pointer(instruction),
            Some(address) => address,
            None => return Step::Failed,
        };
        let frame = registers.frame.map_or(UNKNOWN, |frame| frame as u64);
        let mut next = UnwindRegsX86_64::new(instruction, registers.stack as u64, frame);
        let mut read = |address| read(address as usize).map(|word| word as u64).ok_or(());
        match self
            .0
            .unwind_frame(address, &mut next, &mut cache.0, &mut read)
        {
            Ok(Some(return_address)) => Step::Caller(Registers {
                instruction: return_address as usize,
                stack: next.sp() as usize,
                frame: (next.bp() != UNKNOWN).then(|| next.bp() as usize),
            }),
            Ok(None) => Step::Root,
            Err(framehop::Error::CouldNotReadStack(UNKNOWN)) if registers.frame.is_none() => {
                Step::NeedsFramePointer
            }
            Err(_) => Step::Failed,
        }
    }
}

/// Returns the caller's registers on the assumption that the callee has not touched the stack.
pub fn leave_frameless(
    registers: Registers,
    read: impl FnOnce(usize) -> Option<usize>,
) -> Option<Registers> {
    Some(Registers {
        instruction: read(registers.stack)?,
        stack: registers.stack + WORD_BYTES,
        frame: registers.frame,
    })
}

/// Returns where the address lies that leads back into the frame with this stack pointer.
pub fn return_address_slot(stack_pointer: usize) -> usize {
    stack_pointer - WORD_BYTES
}

/// Whether the bytes before an address may be a call that returns there.
pub fn ends_with_call(code: [u8; CALL_BYTES]) -> bool {
    let is_indirect = |at: usize| code[at] == 0xff && code[at + 1] & 0x38 == 0x10;
    code[2] == 0xe8 || [0, 1, 3, 4, 5].into_iter().any(is_indirect)
}

/// Guesses the frame pointer of a function that begins with `prologue`.
///
/// A frame pointer points just below the return address. The function's locals may hold stale
/// return addresses, so the search starts above as many bytes as the prologue reserves.
pub fn find_frame_pointer(
    stack_pointer: usize,
    prologue: &[u8],
    mut holds_return_address: impl FnMut(usize) -> bool,
) -> Option<usize> {
    const ALIGNMENT: usize = 16;
    const MAX_SEARCHED_BYTES: usize = 16 << 10;
    let lowest = stack_pointer
        .checked_add(reserved_bytes(prologue))?
        .checked_next_multiple_of(ALIGNMENT)?;
    (lowest..lowest.checked_add(MAX_SEARCHED_BYTES)?)
        .step_by(ALIGNMENT)
        .find(|candidate| holds_return_address(candidate + WORD_BYTES))
}

/// Finds the prologue's `sub rsp, N`, and returns N.
fn reserved_bytes(prologue: &[u8]) -> usize {
    let reserved = (0..prologue.len()).find_map(|at| match prologue[at..] {
        [0x48, 0x83, 0xec, bytes, ..] => Some(i32::from(bytes as i8)),
        [0x48, 0x81, 0xec, a, b, c, d, ..] => Some(i32::from_le_bytes([a, b, c, d])),
        // A return or a call: the prologue is over.
        [0xc3 | 0xe8, ..] => Some(0),
        _ => None,
    });
    reserved
        .and_then(|bytes| bytes.try_into().ok())
        .unwrap_or(0)
}
