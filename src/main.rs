//! The `lanescope` command. Started under the name of another tool, it is that tool's stand-in.

mod commands;
mod input;
mod ui;

use std::io;
use std::process::ExitCode;

use lanescope_compat::Tracer;
use lanescope_launch::Agent;
use lanescope_terminal as terminal;

static AGENT: Agent = Agent {
    bytes: include_bytes!(env!("LANESCOPE_AGENT_PATH")),
    hash: env!("LANESCOPE_AGENT_HASH"),
    hidden_python_files: lanescope_compat::hidden_python_files,
};

fn main() -> ExitCode {
    lanescope_sys::heap::keep_freed_memory();
    let outcome = match lanescope_compat::called_as() {
        Some(stand_in) => {
            lanescope_compat::refresh_folders(None);
            stand_in(Tracer {
                agent: AGENT,
                open: input::open_own_recording,
            })
        }
        None => commands::run(),
    };
    ExitCode::from(outcome.unwrap_or_else(report_failure))
}

/// Prints the error, and returns the status to exit with.
fn report_failure(error: anyhow::Error) -> u8 {
    // Whoever closed the pipe, such as `head`, has what they wanted.
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    terminal::say("error", &format!("{error:#}"));
    error
        .downcast_ref::<lanescope_launch::Error>()
        .map_or(1, lanescope_launch::Error::exit_status)
}
