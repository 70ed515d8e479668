//! Losses and crashes as text, for the lines that stand beside an answer.

use lanescope_analysis::exceptions::Exception;
use lanescope_analysis::trust::Failure;
use lanescope_model::Loss;
use lanescope_model::text::printable;
use lanescope_terminal::loss_line;

use super::causes::phrase;

/// Further doubts are only counted, so that they do not bury the answer.
const MAX_DOUBTS_SHOWN: usize = 3;

/// Renders a line for each loss that puts the answer above it in doubt.
pub fn doubts(doubts: &[Loss]) -> String {
    let mut text = String::new();
    for loss in doubts.iter().take(MAX_DOUBTS_SHOWN) {
        text += &format!("In doubt: {}\n", printable(&loss_line(loss)));
    }
    if let hidden @ 1.. = doubts.len().saturating_sub(MAX_DOUBTS_SHOWN) {
        text += &format!("  (and {hidden} more such losses)\n");
    }
    text
}

/// Says how a process ended, as in "failed with status 139".
pub fn ending(failure: &Failure) -> String {
    failure.exit.map_or("was killed".into(), |status| {
        format!("failed with status {status}")
    })
}

/// Renders an exception as a line that says where it was raised, and one for any message.
pub fn exception_lines(exception: &Exception) -> impl Iterator<Item = String> {
    let place = exception
        .place()
        .map(|place| format!(" in {}", phrase(&place)));
    let first = format!("uncaught {}{}", exception.name, place.unwrap_or_default());
    let message = (!exception.message.is_empty()).then(|| format!("  {}", exception.message));
    [first].into_iter().chain(message)
}

/// Names the process that failed first, if any did.
pub fn failures(failures: &[Failure]) -> String {
    let Some((first, others)) = failures.split_first() else {
        return String::new();
    };
    let who = match first.rank {
        Some(rank) => format!("Rank {rank}"),
        None if first.process.0 == 0 => "The program".into(),
        None => printable(&first.command),
    };
    let others = if others.is_empty() {
        String::new()
    } else {
        format!(" ({} more failed later)", others.len())
    };
    let exception: String = (first.exception.iter().flat_map(exception_lines))
        .map(|line| format!("  {}\n", printable(&line)))
        .collect();
    format!(
        "{who} {}{others}, so the run may be cut short.\n{exception}",
        ending(first)
    )
}
