//! `lanescope pause` and `lanescope resume`.

use std::path::PathBuf;

use anyhow::Result;
use lanescope_launch::steering::{self, Answers};
use lanescope_model::RankSet;
use lanescope_model::units::counted;
use lanescope_terminal as terminal;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a run that is being recorded
    run: PathBuf,
}

/// Pauses or resumes the recording. The status is 1 if there are processes and none of them
/// answers.
pub fn run(Arguments { run }: Arguments, paused: bool) -> Result<u8> {
    let answers = steering::set_paused(&run, paused)?;
    let processes = counted(answers.obeyed as u64, "process", "processes");
    terminal::inform(&format!(
        "Recording is {} in {processes}.",
        if paused { "paused" } else { "on" }
    ));
    mention_silent(&answers);
    Ok((answers.obeyed == 0 && !answers.silent.is_empty()).into())
}

/// Warns of the processes that did not answer a request.
pub(super) fn mention_silent(Answers { silent, .. }: &Answers) {
    let Some(first) = silent.first() else { return };
    let ranks: RankSet = silent.iter().filter_map(|process| process.rank).collect();
    let which = if ranks.is_empty() {
        format!("such as {} on {}", first.pid, first.host)
    } else {
        format!("of {}", ranks.phrase())
    };
    terminal::warn(
        &format!(
            "{} did not answer, {which}",
            counted(silent.len() as u64, "process", "processes")
        ),
        "see whether the job is stopped or dead; a process that goes on obeys then",
    );
}
