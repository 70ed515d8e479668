//! The `lanescope` command. Each verb has a file, and does its work through the crates.

mod causal;
mod cluster;
mod compat;
mod completions;
mod demo;
mod devices;
mod diff;
mod doctor;
mod export;
mod filter;
mod functions;
mod input;
mod instrument;
mod last;
mod long_jobs;
mod metrics;
mod query;
mod record;
mod repeats;
mod report;
mod sampling;
mod steer;
mod text_file;
mod ui;
mod view;
mod why;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use lanescope_launch::Agent;

static AGENT: Agent = Agent {
    bytes: include_bytes!(env!("LANESCOPE_AGENT_PATH")),
    hash: env!("LANESCOPE_AGENT_HASH"),
};

/// One tracer for programs that span Python, native code and GPUs
#[derive(Parser)]
#[command(
    name = "lanescope",
    version,
    max_term_width = 100,
    after_help = "Start with: lanescope record python train.py"
)]
enum Verb {
    Record(Box<record::Arguments>),
    Report(report::Arguments),
    Why(why::Arguments),
    View(view::Arguments),
    Last(last::Arguments),
    Diff(diff::Arguments),
    Query(query::Arguments),
    Export(export::Arguments),
    /// Stop recording a live run, and let its job go on
    #[command(after_help = "Example: lanescope pause run")]
    Pause(steer::Switch),
    /// Go on recording a live run
    #[command(after_help = "Example: lanescope resume run")]
    Resume(steer::Switch),
    Snapshot(steer::Snapshot),
    Instrument(instrument::Arguments),
    Causal(causal::Arguments),
    Devices(devices::Arguments),
    Demo(demo::Arguments),
    Compat(compat::Arguments),
    /// Check what works on this machine, and say how to fix what does not
    #[command(after_help = "Example: lanescope doctor")]
    Doctor,
    Completions(completions::Arguments),
    #[command(hide = true)]
    Work,
}

fn run_verb() -> anyhow::Result<u8> {
    match Verb::parse() {
        Verb::Record(arguments) => record::run(*arguments),
        Verb::Report(arguments) => report::run(arguments).map(|()| 0),
        Verb::Why(arguments) => why::run(arguments).map(|()| 0),
        Verb::View(arguments) => view::run(arguments).map(|()| 0),
        Verb::Last(arguments) => last::run(arguments).map(|()| 0),
        Verb::Pause(arguments) => steer::switch(arguments, true),
        Verb::Resume(arguments) => steer::switch(arguments, false),
        Verb::Snapshot(arguments) => steer::snapshot(arguments).map(|()| 0),
        Verb::Work => cluster::task::run().map(|()| 0),
        Verb::Diff(arguments) => diff::run(arguments),
        Verb::Query(arguments) => query::run(arguments).map(|()| 0),
        Verb::Export(arguments) => export::run(arguments).map(|()| 0),
        Verb::Instrument(arguments) => instrument::run(arguments).map(|()| 0),
        Verb::Causal(arguments) => causal::run(arguments),
        Verb::Devices(arguments) => devices::run(arguments).map(|()| 0),
        Verb::Demo(arguments) => demo::run(arguments),
        Verb::Compat(arguments) => compat::run(arguments).map(|()| 0),
        Verb::Completions(arguments) => completions::run(arguments).map(|()| 0),
        Verb::Doctor => doctor::run(),
    }
}

fn main() -> ExitCode {
    let outcome = compat::called_as().unwrap_or(run_verb)();
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // Whoever closed the pipe, such as `head`, has what they wanted.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return 0;
        }
        ui::say("error", &format!("{error:#}"));
        error
            .downcast_ref::<lanescope_launch::Error>()
            .map_or(1, lanescope_launch::Error::exit_status)
    }))
}
