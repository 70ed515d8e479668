//! The bar that long work shows on a terminal.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use lanescope_model::Progress;
use lanescope_store::Trace;

/// Work that ends sooner shows no progress.
const PERIOD: Duration = Duration::from_millis(300);

fn current() -> MutexGuard<'static, Option<ProgressBar>> {
    static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn with_progress<T>(trace: &Trace, work: impl FnOnce() -> T) -> T {
    with_progress_of(trace.progress(), work)
}

pub fn with_progress_of<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let style = ProgressStyle::with_template("reading {wide_bar} {percent}% {elapsed}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    *current() = Some(
        ProgressBar::with_draw_target(Some(100), ProgressDrawTarget::stderr()).with_style(style),
    );
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(PERIOD) == Err(mpsc::RecvTimeoutError::Timeout)
                && let Some(bar) = &*current()
            {
                bar.set_position(progress.percent());
                bar.tick();
            }
            end_progress();
        });
        let _working = working;
        work()
    })
}

/// Takes the bar off the screen, for work that has begun to print its result.
pub fn end_progress() {
    if let Some(bar) = current().take() {
        bar.finish_and_clear();
    }
}
