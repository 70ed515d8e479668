//! What stands in for this module on processors other than x86-64.

use lanescope_format::loss::LossCode;

use crate::core::life_cycle;
use crate::core::recorder::report_once;

pub enum Mute {
    ForGood,
}

pub struct ThreadCalls;

impl ThreadCalls {
    pub fn set_muted(&self, _: Mute, _: bool) {}

    pub fn while_muted<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    pub fn is_on_side_stack(&self) -> bool {
        false
    }

    pub fn try_on_side_stack(&self, _: impl FnMut()) {}

    pub fn end_round(&self) {}
}

pub fn look() {}

pub fn prepare_in_forked_child() {}

pub fn real_return_address(address: usize) -> usize {
    address
}

pub fn as_unpatched(instruction: usize, stack: usize) -> (usize, usize) {
    (instruction, stack)
}

pub fn report_losses() {
    if life_cycle::session().is_some_and(|session| session.settings.options.functions) {
        report_once!(
            LossCode::NativeMissing,
            "no native function was patched: that works only on x86-64",
            "use --sample"
        );
    }
}
