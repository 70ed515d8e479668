//! Warnings, errors and tables for people, shared by lanescope's own verbs and the stand-ins.
//!
//! Names come from the traced program, so all text is made [`printable`] before it reaches a
//! terminal.

#![forbid(unsafe_code)]

pub mod table;

use std::collections::HashSet;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lanescope_launch::Warning;
use lanescope_model::text::{self, printable};
use lanescope_model::{Loss, Severity, units};

/// Quotes a path so that it can be pasted into a shell.
pub fn shell_word(path: &Path) -> String {
    printable(&text::command_line([path.as_os_str().as_bytes()]))
}

/// Writes `label: message` to stderr. The message may have several lines. Like the other messages
/// here, it is dropped if stderr is closed.
pub fn say(label: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    let _ = io::stderr().write_all(format!("{label}: {}\n", lines.join("\n")).as_bytes());
}

/// Writes one line to stderr, with no label.
pub fn inform(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// Writes a warning to stderr, with the way to fix it unless `fix` is empty. The warning names
/// lanescope, since it may appear amid the program's own output.
pub fn warn(message: &str, fix: &str) {
    let mut text = printable(message);
    if !fix.is_empty() {
        text += &format!("\n  fix: {}", printable(fix));
    }
    say("lanescope: warning", &text);
}

/// The number of columns to fill: the terminal's width, or 120 if there is no terminal.
pub fn width() -> usize {
    terminal_size::terminal_size().map_or(120, |(width, _)| usize::from(width.0).max(60))
}

/// Gives a loss's reason, and how often it happened if that was more than once.
pub fn loss_line(loss: &Loss) -> String {
    if loss.count > 1 {
        format!("{} (×{})", loss.reason, units::count(loss.count))
    } else {
        loss.reason.clone()
    }
}

/// Prints each warning once. A problem is often reported while the program runs, and then found
/// again among the run's losses.
#[derive(Default)]
pub struct Warnings {
    said: HashSet<String>,
}

impl Warnings {
    pub fn say(&mut self, Warning { message, fix }: Warning) {
        if self.said.insert(message.clone()) {
            warn(&message, &fix);
        }
    }

    /// Warns of a loss, unless it is only informational.
    pub fn say_loss(&mut self, loss: &Loss) {
        if loss.severity() > Severity::Info && self.said.insert(loss.reason.clone()) {
            warn(&loss_line(loss), loss.fix.as_deref().unwrap_or_default());
        }
    }
}
