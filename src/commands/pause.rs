//! `lanescope pause`, `resume` and `snapshot`.

use std::path::PathBuf;

use anyhow::Result;
use lanescope_launch::steering::{self, Answers};
use lanescope_model::RankSet;

use crate::ui::{self, units::counted};

#[derive(clap::Args)]
pub struct Switch {
    /// The folder of a run that is being recorded
    run: PathBuf,
}

/// Copy what a live run holds now to a new run, and let the recording go on
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope snapshot run -o slow-step")]
pub struct Snapshot {
    /// The folder of a run that is being recorded
    run: PathBuf,
    /// The folder for the copy, which is printed [default: RUN-snapshot-N]
    #[arg(short, long, value_name = "COPY")]
    output: Option<PathBuf>,
}

/// Fails if no process answers.
pub fn switch(Switch { run }: Switch, paused: bool) -> Result<u8> {
    let answers = steering::set_paused(&run, paused)?;
    let processes = counted(answers.obeyed as u64, "process", "processes");
    ui::inform(&format!(
        "Recording is {} in {processes}.",
        if paused { "paused" } else { "on" }
    ));
    mention_silent(&answers);
    Ok((answers.obeyed == 0 && !answers.silent.is_empty()).into())
}

pub fn snapshot(Snapshot { run, output }: Snapshot) -> Result<()> {
    let name: PathBuf = if run.file_name().is_some() {
        run.components().collect()
    } else {
        run.canonicalize()?
    };
    let numbered = |number: u32| {
        let mut path = name.clone().into_os_string();
        path.push(format!("-snapshot-{number}"));
        PathBuf::from(path)
    };
    let copy = output
        .or_else(|| (1..).map(numbered).find(|path| !path.exists()))
        .unwrap_or_default();
    mention_silent(&steering::snapshot(&run, &copy)?);
    println!("{}", copy.display());
    Ok(())
}

fn mention_silent(Answers { silent, .. }: &Answers) {
    let Some(first) = silent.first() else { return };
    let ranks: RankSet = silent.iter().filter_map(|process| process.rank).collect();
    let which = if ranks.is_empty() {
        format!("such as {} on {}", first.pid, first.host)
    } else {
        format!("of {}", ranks.phrase())
    };
    ui::warn(
        &format!(
            "{} did not answer, {which}",
            counted(silent.len() as u64, "process", "processes")
        ),
        "see whether the job is stopped or dead; a process that goes on obeys then",
    );
}
