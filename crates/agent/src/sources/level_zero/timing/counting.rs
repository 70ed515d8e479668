//! Puts queries around the program's kernels, for `--metrics-per-kernel`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lanescope_format::record::Correlation;
use lanescope_level_zero::*;

use super::{Request, Tracker, with};
use crate::core::guard;
use crate::sources::level_zero::commands::Waits;
use crate::sources::level_zero::tools::{Counted, Dispatch, count_refusal};

/// The queries of one append.
pub struct Counting {
    counted: Arc<Counted>,
    is_immediate: bool,
}

impl Tracker {
    /// Gives an append its queries, if it is of a kernel that is to be counted.
    pub fn plan_counting(
        &mut self,
        handle: ze_command_list_handle_t,
        request: Request,
    ) -> Option<Counting> {
        let Request::Kernel { kernel, .. } = request else {
            return None;
        };
        if !self.counts.is_on() {
            return None;
        }
        let list = self.lists.get(&handle)?;
        let (kernel, name) = self.catalog.name(kernel)?;
        let context = list.engine.resources.borrow().context();
        let is_immediate = list.is_immediate;
        let device = list.engine.device.handle;
        let is_changeable = !list.is_mutable && !self.is_capturing(handle);
        let counted = self.counts.prepare(Dispatch {
            context,
            device,
            kernel,
            name,
            is_immediate,
            is_changeable,
        })?;
        Some(Counting {
            counted,
            is_immediate,
        })
    }

    /// Returns the counted kernels of these lists, in the order in which they will run.
    pub fn counted_in(&self, lists: &[ze_command_list_handle_t]) -> Vec<Arc<Counted>> {
        lists
            .iter()
            .filter_map(|list| self.lists.get(list))
            .flat_map(|list| list.counted.iter().cloned())
            .collect()
    }
}

impl Counting {
    /// Waits for the kernel's turn on the device. This must come before anything of the append's
    /// goes into the list.
    pub fn take_turn(&self, list: ze_command_list_handle_t) {
        if self.is_immediate {
            take_turn(list.0 as u64, std::slice::from_ref(&self.counted));
        }
    }

    /// Makes the program's `append` between the beginning and the end of the queries.
    pub fn around(
        self,
        list: ze_command_list_handle_t,
        waits: Waits,
        correlation: Option<Correlation>,
        append: impl FnOnce() -> ze_result_t,
    ) -> ze_result_t {
        let Self {
            counted,
            is_immediate,
        } = self;
        let has_begun = guard::run(false, || counted.slot.begin(list, waits));
        let status = append();
        let is_counted = has_begun && guard::run(false, || counted.slot.end(list));
        with(|tracker| match (is_counted, status == ZE_RESULT_SUCCESS) {
            (true, is_wanted) if is_immediate => {
                tracker
                    .counts
                    .add_run(list.0 as u64, counted, correlation, is_wanted)
            }
            (true, true) => {
                _ = tracker
                    .lists
                    .entry(list)
                    .and_modify(|list| list.counted.push(counted))
            }
            (false, true) => {
                counted.slot.spoil();
                count_refusal();
            }
            (_, false) => counted.slot.spoil(),
        });
        status
    }
}

/// Waits, with no lock held, until `stream` may run these kernels alone.
pub fn take_turn(stream: u64, kernels: &[Arc<Counted>]) {
    let Some(began) = (!kernels.is_empty()).then(Instant::now) else {
        return;
    };
    while with(|tracker| tracker.counts.must_wait(stream, kernels, began)) == Some(true) {
        std::thread::sleep(Duration::from_micros(50));
    }
}
