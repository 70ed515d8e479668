//! Stacks cannot be walked on these processors, so each step fails. Callers check [`CAN_UNWIND`].

use std::marker::PhantomData;

use crate::arch::{Registers, Step};

pub const CAN_UNWIND: bool = false;
pub const SIGNAL_RETURN_BYTES: usize = 0;
pub const CALL_BYTES: usize = 0;

const UNKNOWN: Registers = Registers {
    instruction: 0,
    stack: 0,
    frame: None,
};

pub fn current_registers() -> Registers {
    UNKNOWN
}

pub fn registers_in_context(_: usize, _: impl FnMut(usize) -> Option<usize>) -> Option<Registers> {
    None
}

pub fn registers_in_sample(_: [usize; 3]) -> Registers {
    UNKNOWN
}

pub struct Unwinder<Section>(PhantomData<Section>);

#[derive(Default)]
pub struct UnwindCache(());

impl<Section> Default for Unwinder<Section> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Section> Unwinder<Section> {
    pub fn add_module(&mut self, _: framehop::Module<Section>) {}

    pub fn step(
        &self,
        _: &mut UnwindCache,
        _: Registers,
        _: bool,
        _: impl FnMut(usize) -> Option<usize>,
    ) -> Step {
        Step::Failed
    }
}

pub fn leave_frameless(_: Registers, _: impl FnOnce(usize) -> Option<usize>) -> Option<Registers> {
    None
}

pub fn return_address_slot(stack_pointer: usize) -> usize {
    stack_pointer
}

pub fn ends_with_call(_: [u8; CALL_BYTES]) -> bool {
    false
}

pub fn find_frame_pointer(_: usize, _: &[u8], _: impl FnMut(usize) -> bool) -> Option<usize> {
    None
}
