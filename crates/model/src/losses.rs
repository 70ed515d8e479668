//! The rows of the table `losses`, and their sums by process and reason.

use std::collections::BTreeMap;

pub use lanescope_format::loss::{Answer, LossCode, Severity};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};

use crate::ProcessId;

/// Something that the program did and the trace lacks or has wrong.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Loss {
    /// The process that it happened in, or `None` if it concerns the whole trace.
    pub process: Option<ProcessId>,
    /// A sentence for people. Where `count` is above 1, it reads well after that number.
    pub reason: String,
    pub count: u64,
    /// What the user can do so that it does not happen again.
    pub fix: Option<String>,
    pub code: LossCode,
}

impl Loss {
    pub fn severity(&self) -> Severity {
        self.code.severity()
    }

    /// Returns the reasons of those losses that are more than a note.
    pub fn reasons_worth_a_warning(losses: &[Self]) -> impl Iterator<Item = String> {
        let serious = losses
            .iter()
            .filter(|loss| loss.severity() > Severity::Info);
        serious.map(|loss| loss.reason.clone())
    }

    /// Writes losses as users see them in JSON, where each has its severity beside its code.
    pub fn serialize_list<S: Serializer>(
        losses: &[Self],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(losses.iter().map(WithSeverity))
    }
}

struct WithSeverity<'a>(&'a Loss);

impl Serialize for WithSeverity<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Loss {
            process,
            reason,
            count,
            fix,
            code,
        } = self.0;
        let mut row = serializer.serialize_struct("Loss", 6)?;
        row.serialize_field("process", process)?;
        row.serialize_field("reason", reason)?;
        row.serialize_field("count", count)?;
        row.serialize_field("fix", fix)?;
        row.serialize_field("code", code)?;
        row.serialize_field("severity", code.severity().name())?;
        row.end()
    }
}

/// Sums the losses that have the same process, reason and code.
#[derive(Default)]
pub struct Losses(BTreeMap<(Option<ProcessId>, String, LossCode), (u64, String)>);

impl Losses {
    /// Adds nothing if `count` is 0. An empty `fix` means that there is none.
    pub fn add(
        &mut self,
        process: Option<ProcessId>,
        code: LossCode,
        reason: &str,
        count: u64,
        fix: &str,
    ) {
        /// Past this many reasons, further losses keep their code and count, and share one reason.
        const MAX_REASONS: usize = 100_000;
        if count > 0 {
            let (reason, fix) = if self.0.len() < MAX_REASONS {
                (reason, fix)
            } else {
                ("further losses", "")
            };
            let (total, _) = self
                .0
                .entry((process, reason.into(), code))
                .or_insert_with(|| (0, fix.into()));
            *total = total.saturating_add(count);
        }
    }

    pub fn into_rows(self) -> Vec<Loss> {
        let row = |((process, reason, code), (count, fix)): (_, (u64, String))| Loss {
            process,
            reason,
            count,
            fix: (!fix.is_empty()).then_some(fix),
            code,
        };
        self.0.into_iter().map(row).collect()
    }
}
