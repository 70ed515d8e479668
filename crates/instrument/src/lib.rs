//! Writes a copy of a program or library that records its own functions.
//!
//! `lanescope_patch` decides what can be patched and makes the new bytes. This crate puts them and
//! the agent on disk. It never changes the input, and its outputs appear by rename.

#![forbid(unsafe_code)]

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use lanescope_format::settings::selection::Selection;
use lanescope_launch::Agent;
use lanescope_model::text;
use lanescope_patch::rewrite::{self, AGENT_FOLDER, AGENT_NAME};
use lanescope_patch::{Matcher, Obstacle, Patch, Plan, Refusal};
use lanescope_symbols::Binary;
use lanescope_terminal as terminal;
use serde::Serialize;

/// A function that the selection matches, and whether it can be patched.
#[derive(Serialize)]
pub struct Function {
    pub name: String,
    pub symbol: String,
    /// The address in the file, before any load bias.
    pub address: u64,
    pub bytes: u64,
    pub instructions: usize,
    pub patched: bool,
    /// Why the function is left out, if it is.
    pub reason: Option<String>,
    #[serde(skip)]
    pub patch: Result<Patch, Obstacle>,
}

/// A binary, with the plan for patching it.
pub struct Instrumentation {
    path: PathBuf,
    binary: Binary,
    /// The functions that the selection matches, in order of address.
    pub functions: Vec<Function>,
}

fn refused(path: &Path, refusal: &Refusal) -> anyhow::Error {
    anyhow!(
        "cannot patch {}: {refusal}\n  fix: {}",
        path.display(),
        refusal.fix()
    )
}

impl Instrumentation {
    /// Reads the binary and decides which functions can be patched. It writes nothing.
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

    /// Fails, with the likely reason, if the selection matches no function.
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
                terminal::shell_word(&self.path)
            ),
        }
    }

    /// Writes the patched copy to `output`, and the agent into a folder beside it.
    pub fn write(&self, agent: Agent, output: &Path) -> Result<()> {
        let input = self.path.metadata()?;
        let old = output.metadata().ok();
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
            replace(&agents.join(AGENT_NAME), 0o644, &[(0, agent.bytes)])?;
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

/// Writes each part at its offset. The file appears by rename, so that a process which has the old
/// one loaded goes on unharmed.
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
