//! Calls each source's [`Watcher`] when it is due.

use std::time::{Duration, Instant};

use lanescope_format::record::Record;

use crate::core::guard;
use crate::core::source::{self, Watcher};

/// The time until a watcher's first look, and the least between two looks of one that named no time.
const MIN_PAUSE: Duration = Duration::from_millis(10);

struct Scheduled {
    watcher: Box<dyn Watcher>,
    due: Instant,
    /// Whether the saver thread must wake for the next look.
    is_punctual: bool,
}

/// The watchers of one saver thread.
pub struct Watchers(Vec<Scheduled>);

impl Watchers {
    pub fn new(may_keep_files_open: bool) -> Self {
        let mut all = Vec::new();
        source::each(|source| {
            all.extend(
                source
                    .watcher(may_keep_files_open)
                    .map(|watcher| Scheduled {
                        watcher,
                        due: Instant::now() + MIN_PAUSE,
                        is_punctual: true,
                    }),
            );
        });
        Self(all)
    }

    /// Returns the time at which the saver thread must wake for the next look, if it must.
    pub fn next_due(&self) -> Option<Instant> {
        let punctual = self.0.iter().filter(|scheduled| scheduled.is_punctual);
        punctual.map(|scheduled| scheduled.due).min()
    }

    /// Has each watcher look that is due.
    pub fn look(&mut self, write: &mut dyn FnMut(Record) -> bool) {
        let now = Instant::now();
        for scheduled in self.0.iter_mut().filter(|scheduled| scheduled.due <= now) {
            let pause = guard::run(None, || scheduled.watcher.look(write));
            scheduled.due = now + pause.unwrap_or(MIN_PAUSE);
            scheduled.is_punctual = pause.is_some();
        }
    }
}
