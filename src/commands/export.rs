//! `lanescope export`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use clap::error::ErrorKind;
use lanescope_export::rocprof::Document;
use lanescope_export::{LeftOut, partitions};

use crate::cluster::{self, task::Work};
use crate::{input, ui};

/// Write a trace in another tool's format
#[derive(clap::Args)]
#[command(
    after_help = "Example: lanescope export run --format perfetto -o run.pftrace --from 1.5s --to 2s"
)]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
    #[arg(long, value_enum)]
    format: Format,
    /// The file or folder to write; - is stdout
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// Leave out what ended before this time from the trace's start, such as 1.5s
    #[arg(long, value_name = "TIME", value_parser = ui::units::parse_duration)]
    from: Option<i64>,
    /// Leave out what began after this time
    #[arg(long, value_name = "TIME", value_parser = ui::units::parse_duration)]
    to: Option<i64>,
    #[command(flatten)]
    cluster: cluster::Arguments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One file for ui.perfetto.dev, with arrows from launches to kernels
    Perfetto,
    /// One file of Chrome's trace event JSON
    Chrome,
    /// A folder with a file for each table, or for a job with ranks a folder, partitioned by rank
    Parquet,
    /// A folder with a CSV file for each table
    Csv,
    /// A folder with traces.otf2 and its files, as Score-P writes them; or the path of the .otf2 file
    Otf2,
    /// One .cubex file, Score-P's call-path profile
    Cube,
    /// One file of stacks with their nanoseconds, for flame graphs; from samples, or else from spans
    Folded,
    /// One JSON file of call-path profiles as rocprof-sys writes them, which Hatchet reads
    Timemory,
    /// One SQLite file in the schema of AMD's rocprofv3
    Rocpd,
    /// A folder with rocprofv3's CSV files and statistics
    RocprofCsv,
    /// One file of rocprofv3's results JSON
    RocprofJson,
    /// One Perfetto file in rocprofv3's layout
    RocprofPftrace,
}

/// It is no fault of the output's path, and names its own fix.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct ClusterFailure(anyhow::Error);

pub fn run(arguments: Arguments) -> Result<()> {
    if arguments
        .from
        .zip(arguments.to)
        .is_some_and(|(from, to)| from > to)
    {
        clap::Error::raw(
            ErrorKind::ValueValidation,
            "--from is later than --to\n  fix: swap them\n",
        )
        .exit();
    }
    let cluster = arguments.cluster.into_cluster();
    if cluster.is_some() && !matches!(arguments.format, Format::Parquet) {
        let message = "only parquet is written on a cluster\n  fix: leave out --scheduler\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    let trace = cluster.as_ref().map_or_else(
        || input::open(&arguments.trace),
        |it| it.open(&arguments.trace),
    )?;
    refuse_part_of_the_trace(&arguments.trace, &arguments.output)?;
    let at = |offset_ns: i64| trace.start_ns().saturating_add(offset_ns);
    let window = arguments.from.map_or(i64::MIN, at)..=arguments.to.map_or(i64::MAX, at);
    if *window.start() > trace.end_ns() {
        let length = ui::units::duration(trace.end_ns() - trace.start_ns());
        ui::warn(
            &format!("the trace is {length} long, so --from leaves no events"),
            "give an earlier time",
        );
    }
    let format = match arguments.format {
        Format::Perfetto => lanescope_export::Format::Perfetto,
        Format::Chrome => lanescope_export::Format::Chrome,
        Format::Parquet => lanescope_export::Format::Parquet,
        Format::Csv => lanescope_export::Format::Csv,
        Format::Otf2 => lanescope_export::Format::Otf2,
        Format::Cube => lanescope_export::Format::Cube,
        Format::Folded => lanescope_export::Format::Folded,
        Format::Timemory => lanescope_export::Format::Timemory,
        Format::Rocpd => lanescope_export::Format::Rocprof(Document::Rocpd),
        Format::RocprofCsv => lanescope_export::Format::RocprofCsv,
        Format::RocprofJson => lanescope_export::Format::Rocprof(Document::Json),
        Format::RocprofPftrace => lanescope_export::Format::Rocprof(Document::Pftrace),
    };
    let export = || match &cluster {
        None => ui::with_progress(&trace, || {
            lanescope_export::export(&trace, format, &window, &arguments.output)
        }),
        Some(cluster) => partitions::export(&trace, &arguments.output, |folder, layout| {
            let work = Work::Parquet {
                folder: folder.into(),
                layout,
                window: window.clone(),
            };
            Ok(cluster
                .gather(&trace, &work, |reasons: Vec<String>| {
                    trace.add_loss_reasons(reasons)
                })
                .map_err(ClusterFailure)?)
        })
        .map(|()| LeftOut::default()),
    };
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match cleaning_up_on_signals(export) {
        Err(cause)
            if cause.is::<lanescope_store::Error>()
                || cause.is::<ClusterFailure>()
                || cause.downcast_ref().is_some_and(is_closed_pipe) =>
        {
            return Err(cause);
        }
        Err(cause) => bail!(
            "cannot write {}: {cause}\n  fix: choose another path with -o, on a disk with room",
            arguments.output.display()
        ),
        Ok(left_out) => name_left_out(
            "this format",
            &left_out,
            "parquet and perfetto keep every table",
        ),
    }
    input::mention_losses(&trace, &arguments.trace);
    Ok(())
}

/// Warns of each table that `what` has no place for, if there is any.
pub fn name_left_out(what: &str, left_out: &LeftOut, fix: &str) {
    let tables: Vec<_> = left_out
        .iter()
        .map(|(rows, count)| format!("{} of {rows}", ui::units::count(count)))
        .collect();
    if !tables.is_empty() {
        let total = ui::units::counted(left_out.total(), "row", "rows");
        ui::warn(
            &format!("{what} has no place for {total}: {}", tables.join(", ")),
            fix,
        );
    }
}

pub fn refuse_part_of_the_trace(trace: &Path, output: &Path) -> Result<()> {
    let (Ok(trace), Ok(output)) = (trace.canonicalize(), output.canonicalize()) else {
        return Ok(());
    };
    if output.parent() == Some(&trace) && lanescope_launch::is_part_of_a_run(&output) {
        bail!(
            "{} is part of the run\n  fix: choose another path for the output",
            output.display()
        );
    }
    ensure!(
        output != trace || trace.is_dir(),
        "{} is the trace itself\n  fix: choose another path for the output",
        output.display()
    );
    Ok(())
}

/// Lets the export remove its draft before a signal ends the process. A second signal ends it at once.
fn cleaning_up_on_signals<T>(export: impl FnOnce() -> T) -> T {
    static RECEIVED: AtomicI32 = AtomicI32::new(0);
    extern "C" fn on_signal(signal: libc::c_int) {
        RECEIVED.store(signal, Relaxed);
        lanescope_export::cancel();
        cluster::cancel();
        // SAFETY: allowed in a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: the handler only stores to atomics.
    unsafe {
        // Past `ulimit -f` a write should fail, not kill.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            if libc::signal(signal, on_signal as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
        let outcome = export();
        if let signal @ 1.. = RECEIVED.load(Relaxed) {
            libc::raise(signal);
        }
        outcome
    }
}
