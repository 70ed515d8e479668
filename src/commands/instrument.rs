//! `lanescope instrument`.

use std::fs::{self, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use lanescope_format::selection::Selection;
use lanescope_model::text;
use lanescope_patch::rewrite::{self, AGENT_FOLDER, AGENT_NAME};
use lanescope_patch::{Matcher, Obstacle, Patch, Plan, Refusal};
use lanescope_symbols::Binary;
use serde::Serialize;

use crate::ui::table::{Field, Table};
use crate::{AGENT, functions, ui};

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

/// One that the selection takes.
#[derive(Serialize)]
pub struct Function {
    pub name: String,
    pub symbol: String,
    /// In the file, before any load bias.
    pub address: u64,
    pub bytes: u64,
    pub instructions: usize,
    pub patched: bool,
    /// Why it is not.
    pub reason: Option<String>,
    #[serde(skip)]
    pub patch: Result<Patch, Obstacle>,
}

/// A binary, with what would be done to it.
pub struct Instrumentation {
    path: PathBuf,
    binary: Binary,
    /// In order of address.
    pub functions: Vec<Function>,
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
    instrumentation.write(&output)?;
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
    ui::inform(&format!(
        "Wrote {} with {} patched. Each run goes to $LANESCOPE_OUTPUT, or else to ./lanescope-PROGRAM-PID.",
        output.display(),
        ui::units::counted(patched as u64, "function", "functions"),
    ));
    if let Some(first) = instrumentation
        .functions
        .iter()
        .find(is_lost)
        .filter(|_| !arguments.list)
    {
        let count = ui::units::counted(
            instrumentation.functions.iter().filter(is_lost).count() as u64,
            "function",
            "functions",
        );
        let reason = first.reason.as_deref().unwrap_or_default();
        ui::warn(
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
    table.take_text(io::stdout().is_terminal().then(ui::width))
}

fn refused(path: &Path, refusal: &Refusal) -> anyhow::Error {
    anyhow!(
        "cannot patch {}: {refusal}\n  fix: {}",
        path.display(),
        refusal.fix()
    )
}

impl Instrumentation {
    pub fn plan(path: &Path, selection: &Selection) -> Result<Self> {
        let matcher = Matcher::new(selection)?;
        let plan = || -> Result<Self, Refusal> {
            let binary = Binary::open(path)?;
            rewrite::check(&binary, path)?;
            let verdicts = lanescope_patch::judge(
                &binary,
                &fs::canonicalize(path).unwrap_or_default(),
                &matcher,
                |_| true,
            )?;
            let functions = verdicts.into_iter().map(|verdict| {
                let symbol = text::from_bytes(verdict.symbol.name);
                Function {
                    name: lanescope_symbols::demangle(&symbol).into(),
                    symbol,
                    address: verdict.symbol.address,
                    bytes: verdict.symbol.size,
                    instructions: verdict.instructions,
                    patched: verdict.patch.is_ok(),
                    reason: verdict.patch.as_ref().err().map(Obstacle::to_string),
                    patch: verdict.patch,
                }
            });
            Ok(Self {
                path: path.into(),
                functions: functions.collect(),
                binary,
            })
        };
        plan().map_err(|refusal| refused(path, &refusal))
    }

    pub fn check_for_match(&self) -> Result<()> {
        let path = self.path.display();
        match (self.functions.is_empty(), self.binary.is_stripped()) {
            (false, _) => Ok(()),
            (true, true) => bail!(
                "no function of {path} matches, and it is stripped\n  \
                 fix: build it with symbols, or install its debug file"
            ),
            (true, false) => bail!(
                "no function of {path} matches\n  fix: see the names with: lanescope instrument --list {}",
                ui::shell_word(&self.path)
            ),
        }
    }

    /// Also puts the agent beside it.
    pub fn write(&self, output: &Path) -> Result<()> {
        let (input, old) = (self.path.metadata()?, output.metadata().ok());
        if old
            .as_ref()
            .is_some_and(|old| (old.dev(), old.ino()) == (input.dev(), input.ino()))
        {
            bail!(
                "{} is the input, which is never changed\n  fix: choose another name with -o",
                output.display()
            );
        }
        if old.is_some_and(|old| !old.is_file()) {
            bail!(
                "{} is not a file\n  fix: choose another name with -o",
                output.display()
            );
        }
        let plan = Plan(
            self.functions
                .iter()
                .filter_map(|function| function.patch.clone().ok())
                .collect(),
        );
        let rewritten = rewrite::rewrite(&self.binary, &plan)
            .map_err(|refusal| refused(&self.path, &refusal))?;
        let write = || {
            let output = fs::canonicalize(output).or_else(|_| std::path::absolute(output))?;
            let agents = output.with_file_name(AGENT_FOLDER);
            fs::create_dir(&agents)
                .or_else(|cause| if agents.is_dir() { Ok(()) } else { Err(cause) })?;
            replace(&agents.join(AGENT_NAME), 0o644, &[(0, AGENT.bytes)])?;
            replace(
                &output,
                input.mode() & 0o777,
                &[
                    (0, &rewritten.head),
                    (rewritten.tail_offset, &rewritten.tail),
                ],
            )
        };
        write().map_err(|cause| {
            anyhow!(
                "cannot write {}: {cause}\n  fix: choose another place with -o",
                output.display()
            )
        })
    }
}

/// By rename, so that a process which has the old file loaded goes on.
fn replace(path: &Path, mode: u32, parts: &[(u64, &[u8])]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let draft = tempfile::Builder::new()
        .prefix(".lanescope-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)?;
    parts
        .iter()
        .try_for_each(|(offset, bytes)| draft.as_file().write_all_at(bytes, *offset))?;
    Ok(draft.persist(path).map(drop)?)
}
