//! `lanescope view`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lanescope_model::units;
use lanescope_store::Trace;
use lanescope_terminal as terminal;
use lanescope_viewer::server::{Server, Session, Side};
use lanescope_viewer::{Index, Sources};

use super::diff;
use crate::{input, ui};

const MAX_CHANGES_SHOWN: usize = 2000;

/// Open a trace in the browser: the causes, a timeline, flame graphs, tables and SQL
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope view run")]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
    /// A second trace, to compare with the first as `diff` does
    after: Option<PathBuf>,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Print the URL, and start no browser
    #[arg(long)]
    no_open: bool,
    /// Show source files under this folder, in place of the working one; may be repeated
    #[arg(long, value_name = "FOLDER")]
    source: Vec<PathBuf>,
    /// How long a query may run
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::parse_duration)]
    sql_timeout: i64,
    /// Build the index anew, even if it is cached
    #[arg(long)]
    reindex: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    for path in [&arguments.trace]
        .into_iter()
        .chain(&arguments.after)
        .chain(&arguments.source)
    {
        path.metadata().map_err(|cause| {
            anyhow!(
                "cannot read {}: {cause}\n  fix: check the path and its permissions",
                path.display()
            )
        })?;
    }
    // The root folder would expose every file, so it is never the default.
    let working_folder = std::env::current_dir()
        .ok()
        .filter(|folder| arguments.source.is_empty() && folder.parent().is_some());
    let sources = Sources::under(arguments.source.iter().cloned().chain(working_folder))?;
    let port = arguments.port.unwrap_or(0);
    let server = Server::bind(port).map_err(|cause| {
        anyhow!("cannot listen on port {port}: {cause}\n  fix: give another with --port, or leave it out")
    })?;

    let (paths, difference) = match &arguments.after {
        None => (vec![arguments.trace.clone()], None),
        Some(after) => compare(&arguments.trace, after).map(|(paths, json)| (paths, Some(json)))?,
    };
    let sides = paths
        .into_iter()
        .map(|path| side(path, arguments.reindex))
        .collect::<Result<_>>()?;
    writeln!(io::stdout(), "{}", server.url())?;
    let port = server.port();
    terminal::inform(&format!(
        "From another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} {}",
        own_address()
    ));
    terminal::inform("Press Ctrl-C to stop.");
    if !arguments.no_open {
        open_browser(&server.single_use_url());
    }
    let Err(cause) = server.serve(Session {
        sides,
        difference,
        sources,
        sql_timeout: Duration::from_nanos(arguments.sql_timeout as u64),
        export_perfetto: |trace, window, path| {
            lanescope_export::perfetto::export(trace, window, path).map(drop)
        },
    });
    Err(cause).context("cannot start the server")
}

/// Returns the first repeat of each side, and what changed.
fn compare(before: &Path, after: &Path) -> Result<(Vec<PathBuf>, serde_json::Value)> {
    let diff::Comparison {
        difference,
        first_repeats,
        ..
    } = diff::Comparison::of(before, after)?;
    let mut json = serde_json::to_value(&difference)?;
    let lists = json
        .as_object_mut()
        .into_iter()
        .flatten()
        .filter_map(|(_, value)| value.as_array_mut());
    lists.for_each(|list| list.truncate(MAX_CHANGES_SHOWN));
    json["verdict"] = match ui::changes::objection(&difference) {
        Some(objection) => format!("not comparable, since {objection}"),
        None => ui::changes::verdict(&difference.time),
    }
    .into();
    Ok((first_repeats.into(), json))
}

fn side(path: PathBuf, reindex: bool) -> Result<Side> {
    if reindex {
        lanescope_store::forget(&path);
    }
    Ok(Side {
        title: path.display().to_string(),
        index: open_index(&input::open(&path)?)?,
    })
}

/// Opens the viewer's index of a trace, with a progress bar if it must be built.
pub fn open_index(trace: &Trace) -> Result<Index> {
    // SAFETY: ignoring a signal installs no handler. Past `ulimit -f` a write then fails, and the
    // store tries another place.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    ui::with_progress(trace, || Index::open(trace.clone()))
}

/// The user and the host, as in `ada@node17`.
fn own_address() -> String {
    std::env::var("USER")
        .map(|user| user + "@")
        .unwrap_or_default()
        + &lanescope_sys::host::name()
}

/// With no display, xdg-open would start a text browser in this terminal.
fn open_browser(url: &str) {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let chosen = std::env::var("BROWSER")
        .ok()
        .filter(|program| !program.is_empty());
    let Some(program) = chosen.or_else(|| {
        ["DISPLAY", "WAYLAND_DISPLAY"]
            .iter()
            .any(is_set)
            .then(|| "xdg-open".into())
    }) else {
        return;
    };
    let mut command = Command::new(&program);
    command
        .arg(url)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    std::thread::spawn(move || {
        let started = command
            .status()
            .context("it did not start")
            .and_then(|status| {
                ensure!(status.success(), "it ended with {status}");
                Ok(())
            });
        if let Err(cause) = started {
            terminal::warn(
                &format!("cannot open the page with {program}: {cause:#}"),
                "open the URL above",
            );
        }
    });
}
