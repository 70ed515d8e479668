//! The only way to read a trace.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use lanescope_ingest::run::{self, Run};
pub use lanescope_ingest::run::{Error, Result};
use lanescope_ingest::{Contents, Scan};
use lanescope_model::{
    Batch, ClockOffsets, Fit, HostClock, Loss, Pause, Process, ProcessId, Progress, Severity, Sites,
};

#[derive(Clone)]
pub struct Trace {
    contents: Arc<Contents>,
    progress: Progress,
    loss_reasons: Arc<Mutex<BTreeSet<String>>>,
}

impl Trace {
    pub fn new(contents: Contents) -> Self {
        let trace = Self {
            contents: Arc::new(contents),
            progress: Progress::default(),
            loss_reasons: Arc::default(),
        };
        trace.remember(trace.known_losses());
        trace
    }

    /// Adds losses that its opener knows of. Call it before the trace is cloned.
    pub fn with_losses(mut self, losses: &[Loss]) -> Self {
        self.remember(losses);
        let contents = Arc::get_mut(&mut self.contents).expect("a trace that has no clones");
        contents.losses.extend_from_slice(losses);
        self
    }

    fn remember(&self, losses: &[Loss]) {
        let worth_a_warning = losses
            .iter()
            .filter(|loss| loss.severity() > Severity::Info);
        self.add_loss_reasons(worth_a_warning.map(|loss| loss.reason.clone()));
    }

    /// For those that were met elsewhere, in a share of this trace.
    pub fn add_loss_reasons(&self, reasons: impl IntoIterator<Item = String>) {
        self.loss_reasons
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(reasons);
    }

    /// The reasons of the warnings and errors that are known without a scan, or that any scan has met.
    pub fn loss_reasons_so_far(&self) -> BTreeSet<String> {
        self.loss_reasons
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Opens a run as it stands, and keeps in it the names of any native code that has none yet. Salvaging its
    /// pools first is the caller's job.
    pub fn open_run(folder: &Path) -> Result<Self> {
        run::open(folder, None).map(Self::new)
    }

    /// The same with a fit for each of its [clocks](Self::clocks), which it keeps too.
    pub fn open_run_with(folder: &Path, fits: Vec<Fit>) -> Result<Self> {
        run::open(folder, Some(fits)).map(Self::new)
    }

    /// What [`Run::share`] gave. Its processes keep their ids.
    pub fn open_share(share: &[u8]) -> Option<Self> {
        run::open_share(share).map(Self::new)
    }

    pub fn as_run(&self) -> Option<&Run> {
        self.contents.source.as_run()
    }

    pub fn clocks(&self) -> &[HostClock] {
        &self.contents.clocks
    }

    pub fn processes(&self) -> &[Process] {
        &self.contents.processes
    }

    /// The id must be one of this trace's.
    pub fn process(&self, id: ProcessId) -> &Process {
        id.find_in(self.processes())
    }

    /// The losses that are known without a scan. Batches may bring more.
    pub fn known_losses(&self) -> &[Loss] {
        &self.contents.losses
    }

    /// For the host that started first.
    pub fn clock_offsets(&self) -> ClockOffsets {
        self.contents.clock_offsets
    }

    pub fn size_bytes(&self) -> u64 {
        self.contents.size_bytes
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// For a pass beside another, so that only one of them counts.
    pub fn without_progress(&self) -> Self {
        Self {
            progress: Progress::default(),
            ..self.clone()
        }
    }

    pub fn start_ns(&self) -> i64 {
        self.processes()
            .first()
            .map_or(0, |process| process.start_ns)
    }

    pub fn end_ns(&self) -> i64 {
        self.processes()
            .iter()
            .map(|process| process.end_ns)
            .max()
            .unwrap_or(0)
    }

    /// Every row of every table. The first batch holds the processes and the known losses, and reads nothing.
    pub fn batches(&self) -> Batches {
        let first = Batch {
            processes: self.processes().to_vec(),
            losses: self.known_losses().to_vec(),
            clocks: self.clocks().to_vec(),
            ..Batch::default()
        };
        Batches {
            trace: self.clone(),
            left: 0..self.processes().len(),
            scan: None,
            first: Some(first),
            batch: Batch::default(),
            pauses_for_dropped: false,
            dropped: None,
        }
    }

    /// The rows that a scan of one process gives.
    pub fn batches_of(&self, process: ProcessId) -> Batches {
        let index = self.processes().partition_point(|other| other.id < process);
        Batches {
            trace: self.clone(),
            left: index..index + 1,
            scan: None,
            first: None,
            batch: Batch::default(),
            pauses_for_dropped: false,
            dropped: None,
        }
    }
}

/// Like an iterator, but each batch lends its memory to the next.
pub struct Batches {
    trace: Trace,
    left: std::ops::Range<usize>,
    scan: Option<Box<dyn Scan>>,
    first: Option<Batch>,
    batch: Batch,
    pauses_for_dropped: bool,
    dropped: Option<Pause>,
}

impl Batches {
    pub fn advance(&mut self) -> Result<Option<&mut Batch>> {
        if let Some(first) = self.first.take() {
            self.batch = first;
            return Ok(Some(&mut self.batch));
        }
        loop {
            self.batch.clear_rows();
            if let Some(scan) = &mut self.scan
                && scan.fill(&mut self.batch)?
            {
                self.trace.remember(&self.batch.losses);
                self.batch.pauses.extend(self.dropped.take());
                return Ok(Some(&mut self.batch));
            }
            self.scan = None;
            let Some(process) = self
                .left
                .next()
                .and_then(|index| self.trace.processes().get(index))
            else {
                return Ok(None);
            };
            let dropped = Pause {
                start_ns: process.start_ns,
                end_ns: process.recorded_from_ns(),
            };
            self.dropped =
                (self.pauses_for_dropped && process.kept_from_ns.is_some()).then_some(dropped);
            (self.batch.process, self.batch.sites) = (process.id, Sites::default());
            self.scan = Some(
                self.trace
                    .contents
                    .source
                    .scan(process, self.trace.progress.clone())?,
            );
        }
    }

    /// For profiles, in which what a window has dropped must not count as the own time of the spans that were open.
    pub fn with_dropped_time_as_pause(self) -> Self {
        Self {
            pauses_for_dropped: true,
            ..self
        }
    }

    /// What [`Self::advance`] last gave.
    pub fn current(&self) -> &Batch {
        &self.batch
    }
}
