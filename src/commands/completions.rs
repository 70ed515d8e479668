//! `lanescope completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;

/// Print a script that completes lanescope's verbs and options in a shell
#[derive(clap::Args)]
#[command(
    after_help = "Example: lanescope completions bash > ~/.local/share/bash-completion/completions/lanescope"
)]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn run(arguments: Arguments) -> Result<()> {
    // The generator would offer hidden verbs too, and panics on a closed pipe.
    let all = super::Verb::command();
    let mut script = Vec::new();
    let verbs = all.get_subcommands().filter(|verb| !verb.is_hide_set());
    let mut shown = clap::Command::new("lanescope")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(verbs.cloned());
    clap_complete::generate(arguments.shell, &mut shown, "lanescope", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
