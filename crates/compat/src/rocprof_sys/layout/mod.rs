//! rocprof-sys's outputs. They have rocprofv3's records for a device's work, and beside those each
//! thread's functions, regions and samples as one call stack. The profiles are in [`timemory`].

mod calls;
mod counters;
mod fates;
mod perfetto;
mod rocpd;
pub mod timemory;

use std::path::Path;

use anyhow::Result;
use lanescope_export::notes::{Notes, Purpose};
use lanescope_export::{LeftOut, destination};
use lanescope_model::{Process, Site, SpanKind};
use lanescope_store::Trace;

use crate::rocprofv3::layout::process::{Carrying, FUNCTIONS};
use crate::rocprofv3::layout::records::Record;
use crate::rocprofv3::layout::{Domain, ProcessData, Selection};

pub use self::calls::Labels;

pub mod category {
    pub const HOST: &str = "host";
    pub const USER: &str = "user";
    pub const PYTHON: &str = "python";
    pub const MPI: &str = "mpi";
    pub const SAMPLING: &str = "timer_sampling";
    pub const PROCESS_SAMPLING: &str = "process_sampling";
    pub const API: &str = "rocm_hip_api";
    pub const MARKER: &str = "rocm_marker_api";
    pub const KERNEL: &str = "rocm_kernel_dispatch";
    pub const COPY: &str = "rocm_memory_copy";
    pub const ALLOCATION: &str = "rocm_memory_allocate";

    pub const ALL: [&str; 11] = [
        HOST,
        USER,
        PYTHON,
        MPI,
        SAMPLING,
        PROCESS_SAMPLING,
        API,
        MARKER,
        KERNEL,
        COPY,
        ALLOCATION,
    ];
}

/// What becomes of a function's calls, or of a marker.
pub enum Verdict {
    Kept,
    Renamed(String),
    Hidden,
    /// The Python calls within it go too.
    HiddenWithCallees,
}

pub type Judge = Box<dyn Fn(SpanKind, &Site) -> Verdict>;

/// What goes into the files.
pub struct Choice {
    /// The window and the periods, which hold for calls and ops alike. Its domains are ignored,
    /// since the categories decide.
    pub selection: Selection,
    pub categories: Vec<&'static str>,
    pub judge: Judge,
    /// Whether the main thread's calls lie in a region with the program's name.
    pub has_root: bool,
    /// Whether slices have their arguments.
    pub annotates: bool,
    /// Whether Python calls have their file and line as arguments.
    pub places_python: bool,
}

impl Default for Choice {
    fn default() -> Self {
        Self {
            selection: Selection::default(),
            categories: category::ALL.into(),
            judge: Box::new(|_, _| Verdict::Kept),
            has_root: false,
            annotates: false,
            places_python: false,
        }
    }
}

impl Choice {
    fn has(&self, category: &str) -> bool {
        self.categories.contains(&category)
    }

    /// Visits the kernels, copies and allocations of the chosen categories.
    pub fn each_device_record(
        &self,
        data: &ProcessData,
        visit: impl FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let domains = [Domain::Kernel, Domain::Copy, Domain::Allocation];
        let chosen: Vec<_> = domains
            .into_iter()
            .filter(|domain| self.has(category_of(*domain)))
            .collect();
        if data.names.devices.is_empty() {
            Ok(())
        } else {
            data.each_record(&chosen, visit)
        }
    }
}

pub fn category_of(domain: Domain) -> &'static str {
    match domain {
        Domain::HipApi => category::API,
        Domain::Marker => category::MARKER,
        Domain::Kernel => category::KERNEL,
        Domain::Copy => category::COPY,
        Domain::Allocation => category::ALLOCATION,
    }
}

/// One process, ready to be written.
pub struct Output<'a> {
    data: ProcessData<'a>,
    choice: &'a Choice,
}

impl<'a> Output<'a> {
    /// Surveys the process. `guests` are the notes of the processes that get no files of their own.
    pub fn new(
        trace: &'a Trace,
        process: &'a Process,
        choice: &'a Choice,
        guests: Notes,
    ) -> Result<Self> {
        let carrying = Carrying {
            everything: false,
            allocations: choice.has(category::ALLOCATION) && choice.selection.periods.is_empty(),
            samples: choice.has(category::SAMPLING),
            counters: choice.has(category::PROCESS_SAMPLING),
        };
        let mut data = ProcessData::without_statistics(
            trace,
            process,
            &choice.selection,
            Purpose::StandIn,
            carrying,
            &fates::ROCPROF_SYS,
        )?;
        data.left_out.retain(|rows| rows != FUNCTIONS);
        data.notes.add_whole_trace(trace);
        data.notes.append(guests);
        Ok(Self { data, choice })
    }

    /// The rows that were recorded, and that rocprof-sys's files have no place for.
    pub fn left_out(&self) -> &LeftOut {
        &self.data.left_out
    }

    /// Writes the Perfetto trace, and adds its labels to `labels`.
    pub fn write_perfetto(&self, labels: &mut Labels, path: &Path) -> Result<()> {
        destination::file(path, |out| {
            perfetto::write(&self.data, self.choice, labels, out)
        })
    }

    /// Writes the rocpd database, and adds its labels to `labels`.
    pub fn write_rocpd(&self, labels: &mut Labels, path: &Path) -> Result<()> {
        destination::named_file(path, |draft| {
            rocpd::write(&self.data, self.choice, labels, draft)
        })
    }
}
