//! Takes the place of this source on processors other than x86-64, where no function can be
//! patched.

use lanescope_format::loss::LossCode;

use crate::core::source::Source;
use crate::core::{life_cycle, recorder};

pub struct Native;

impl Source for Native {
    fn report_losses(&self) {
        if life_cycle::session().is_some_and(|session| session.settings.options.functions) {
            recorder::report_loss(
                LossCode::NativeMissing,
                "no native function was patched: that works only on x86-64",
                "use --sample",
            );
        }
    }
}

pub struct ThreadCalls;

pub fn real_return_address(address: usize) -> usize {
    address
}

pub fn as_unpatched(instruction: usize, stack: usize) -> (usize, usize) {
    (instruction, stack)
}
