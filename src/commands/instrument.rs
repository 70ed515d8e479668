//! `lanescope instrument`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use lanescope_instrument::{Function, Instrumentation};
use lanescope_model::units;
use lanescope_terminal as terminal;
use lanescope_terminal::table::{Field, Table};

use super::record::functions;
use crate::{AGENT, ui};

/// Write a copy of a program or library that records its own functions
#[derive(clap::Args)]
#[command(
    after_help = "Example: lanescope instrument -o app.inst --functions '^solver::' app; ./app.inst"
)]
pub struct Arguments {
    /// The rewritten file. The agent goes into the folder lanescope.libs beside it
    #[arg(
        short,
        long,
        value_name = "OUT",
        required_unless_present = "list",
        requires = "functions"
    )]
    output: Option<PathBuf>,
    #[command(flatten)]
    functions: functions::Arguments,
    /// Print the functions that would be patched, and each that is left out, with the reason
    #[arg(long)]
    list: bool,
    /// Print that list as JSON
    #[arg(long, requires = "list")]
    json: bool,
    /// A program or shared library, which is not changed
    #[arg(value_name = "BINARY")]
    binary: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let selection = arguments.functions.into_selection().unwrap_or_default();
    let instrumentation = Instrumentation::plan(&arguments.binary, &selection)?;
    instrumentation.check_for_match()?;
    if arguments.json {
        ui::print_json(&instrumentation.functions)?;
    } else if arguments.list {
        io::stdout().write_all(listing(&instrumentation.functions).as_bytes())?;
    }
    let Some(output) = arguments.output else {
        return Ok(());
    };
    instrumentation.write(AGENT, &output)?;
    let is_lost = |function: &&Function| {
        function
            .patch
            .as_ref()
            .is_err_and(|obstacle| obstacle.is_loss())
    };
    let patched = instrumentation
        .functions
        .iter()
        .filter(|function| function.patched)
        .count();
    terminal::inform(&format!(
        "Wrote {} with {} patched. Each run goes to $LANESCOPE_OUTPUT, or else to ./lanescope-PROGRAM-PID.",
        output.display(),
        units::counted(patched as u64, "function", "functions"),
    ));
    if let Some(first) = instrumentation
        .functions
        .iter()
        .find(is_lost)
        .filter(|_| !arguments.list)
    {
        let count = units::counted(
            instrumentation.functions.iter().filter(is_lost).count() as u64,
            "function",
            "functions",
        );
        let reason = first.reason.as_deref().unwrap_or_default();
        terminal::warn(
            &format!("{count} left out, such as {}: {reason}", first.name),
            "see them all with --list",
        );
    }
    Ok(())
}

fn listing(functions: &[Function]) -> String {
    let mut table = Table::new(&["address", "bytes", "instructions", "function", "verdict"]);
    for Function {
        name,
        address,
        bytes,
        instructions,
        reason,
        ..
    } in functions
    {
        let numbers = [
            format!("{address:x}"),
            bytes.to_string(),
            instructions.to_string(),
        ]
        .map(Field::Number);
        let verdict = reason
            .as_ref()
            .map_or("patched".into(), |reason| format!("left out: {reason}"));
        table.push(
            numbers
                .into_iter()
                .chain([Field::Text(name.clone()), Field::Text(verdict)]),
        );
    }
    table.take_text(io::stdout().is_terminal().then(terminal::width))
}
