//! Losses, summed by process and reason.

use std::collections::BTreeMap;

use crate::{Loss, ProcessId};

#[derive(Default)]
pub struct Losses(BTreeMap<(Option<ProcessId>, String), (u64, String)>);

impl Losses {
    /// An empty `fix` is none.
    pub fn add(&mut self, process: Option<ProcessId>, reason: &str, count: u64, fix: &str) {
        const MAX_REASONS: usize = 100_000;
        if count > 0 {
            let (reason, fix) =
                if self.0.len() < MAX_REASONS { (reason, fix) } else { ("further losses", "") };
            let (total, _) = self.0.entry((process, reason.into())).or_insert_with(|| (0, fix.into()));
            *total = total.saturating_add(count);
        }
    }

    pub fn into_rows(self) -> Vec<Loss> {
        let row = |((process, reason), (count, fix)): (_, (u64, String))| Loss {
            process,
            reason,
            count,
            fix: (!fix.is_empty()).then_some(fix),
        };
        self.0.into_iter().map(row).collect()
    }
}
