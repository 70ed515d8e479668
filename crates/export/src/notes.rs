//! What a file must say beside its events, so that a damaged run does not read back as clean: how
//! each process ended, its losses, its pauses, and the spans that were still open.

use std::ops::RangeInclusive;

use anyhow::Result;
use lanescope_model::carried::{self, CarriedLoss, CarriedProcess, Identity, Record, Row};
use lanescope_model::{Batch, Loss, Process, Severity, text};
use lanescope_store::Trace;
use serde_json::{Value, json};

use crate::LeftOut;
use crate::Pass;

/// Why a file is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The file stands for the whole trace. So it lists every process, and what it has no place for
    /// is a loss.
    Export,
    /// The file stands in for the output of another tool, and holds what that tool was asked for.
    StandIn,
}

/// The records of one process, and of its guests: the processes that have no file of their own.
#[derive(Clone, Default)]
pub struct Notes(Vec<Record>);

impl Notes {
    /// Begins with the notes that are known without a scan: the process's own row, and its known
    /// losses.
    pub fn new(trace: &Trace, process: &Process, window: &RangeInclusive<i64>) -> Self {
        let own = CarriedProcess::new(process, trace.processes(), window).map(Row::Processes);
        let mut notes = Self(own.into_iter().map(Record::from).collect());
        let losses = trace
            .known_losses()
            .iter()
            .filter(|loss| loss.process == Some(process.id));
        notes.add_losses(trace, losses.cloned());
        notes
    }

    /// Gathers the notes of processes that get no file from a stand-in, if they failed or have
    /// losses.
    pub fn of_guests<'a>(
        trace: &Trace,
        processes: impl IntoIterator<Item = &'a Process>,
    ) -> Result<Self> {
        let mut all = Self::default();
        for process in processes {
            let mut notes = Self::new(trace, process, &crate::WHOLE);
            Pass::over_process(trace, process.id, &crate::WHOLE).each_batch(|batch| {
                notes.add(trace, batch);
                Ok(())
            })?;
            all.host(process, notes, Purpose::StandIn);
        }
        Ok(all)
    }

    pub fn add(&mut self, trace: &Trace, batch: &Batch) {
        self.add_context(trace, batch);
        let unfinished = batch.spans.iter().filter(|span| span.unfinished);
        self.0
            .extend(unfinished.map(|span| Record::from(Row::UnfinishedSpans(span.into()))));
    }

    /// Adds the batch's notes without its unfinished spans, for a format that marks those by
    /// itself.
    pub fn add_context(&mut self, trace: &Trace, batch: &Batch) {
        self.0.extend(carried::context_of(batch, trace.processes()));
    }

    /// Adds what belongs to no one process. Each file of a job gets it, since a file may be read by
    /// itself.
    pub fn add_whole_trace(&mut self, trace: &Trace) {
        self.add_losses(
            trace,
            trace
                .known_losses()
                .iter()
                .filter(|loss| loss.process.is_none())
                .cloned(),
        );
        self.0.extend(
            trace
                .clocks()
                .iter()
                .map(|clock| Record::from(Row::Clocks(clock.clone()))),
        );
    }

    pub fn add_left_out(&mut self, trace: &Trace, left_out: &LeftOut) {
        self.add_losses(trace, left_out.to_losses());
    }

    fn add_losses(&mut self, trace: &Trace, losses: impl Iterator<Item = Loss>) {
        self.0.extend(
            losses
                .map(|loss| Record::from(Row::Losses(CarriedLoss::new(&loss, trace.processes())))),
        );
    }

    /// Takes in the notes of a process that has no events in the format.
    pub fn host(&mut self, guest: &Process, mut notes: Self, purpose: Purpose) {
        notes.retain(|row| !matches!(row, Row::UnfinishedSpans(_)));
        if purpose == Purpose::Export || notes.tells_of_trouble() {
            let guest = Some(Identity::of(guest));
            notes.0.iter_mut().for_each(|record| record.guest = guest);
            self.append(notes);
        }
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&Row) -> bool) {
        self.0.retain(|record| is_wanted(&record.row));
    }

    /// Whether a process failed or has losses.
    pub fn tells_of_trouble(&self) -> bool {
        self.0.iter().any(|record| match &record.row {
            Row::Processes(process) => has_failed(process.exit) || process.has_vanished,
            row => matches!(row, Row::Losses(_)),
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.0.iter()
    }
}

fn has_failed(exit: Option<u8>) -> bool {
    exit.is_some_and(|status| status != 0)
}

/// Returns the losses and the failed processes as JSON, for a profile, which has no room for
/// records. It is `None` for a clean run.
pub fn troubles(trace: &Trace, losses: &[Loss]) -> Option<Value> {
    let failed = trace
        .processes()
        .iter()
        .filter(|process| has_failed(process.exit) || process.has_vanished);
    let failed: Vec<_> = failed
        .map(
            |Process {
                 id,
                 pid,
                 rank,
                 exit,
                 ..
             }| json!({"process": id, "pid": pid, "rank": rank, "exit": exit}),
        )
        .collect();
    if losses.is_empty() && failed.is_empty() {
        return None;
    }
    let losses = Loss::serialize_list(losses, serde_json::value::Serializer).ok()?;
    Some(json!({"losses": losses, "failed_processes": failed}))
}

/// Returns a line for each loss that is worth a warning, to end a text file with. It is empty for a
/// clean run.
pub fn loss_lines(losses: &[Loss]) -> String {
    let line = |Loss {
                    code,
                    count,
                    reason,
                    ..
                }: &Loss| {
        format!(
            "[lanescope] loss {} ({count}): {}\n",
            code.name(),
            text::printable(reason)
        )
    };
    losses
        .iter()
        .filter(|loss| loss.severity() > Severity::Info)
        .map(line)
        .collect()
}
