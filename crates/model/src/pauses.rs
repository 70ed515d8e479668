//! How much of a stretch of time was recorded, given the pauses of its process.

use std::ops::Range;

use crate::Pause;

struct Entry {
    pause: Pause,
    /// The sum of the lengths of all earlier pauses.
    paused_before_ns: i64,
}

/// The pauses of one process, in order of time and with overlaps merged.
#[derive(Default)]
pub struct Pauses(Vec<Entry>);

impl Pauses {
    pub fn new(mut pauses: Vec<Pause>) -> Self {
        pauses.sort_by_key(|pause| pause.start_ns);
        let mut entries: Vec<Entry> = Vec::new();
        for pause in pauses {
            match entries.last_mut() {
                Some(last) if pause.start_ns < last.pause.end_ns => {
                    last.pause.end_ns = last.pause.end_ns.max(pause.end_ns);
                }
                last => {
                    let paused_before_ns = last.map_or(0, |last| last.paused_until(pause.start_ns));
                    entries.push(Entry {
                        pause,
                        paused_before_ns,
                    });
                }
            }
        }
        Self(entries)
    }

    pub fn iter(&self) -> impl Iterator<Item = Pause> {
        self.0.iter().map(|entry| entry.pause)
    }

    /// The time between two moments, less what was paused.
    #[inline]
    pub fn recorded_ns(&self, start_ns: i64, end_ns: i64) -> i64 {
        if self.0.is_empty() {
            return end_ns - start_ns;
        }
        end_ns - start_ns - (self.paused_until(end_ns) - self.paused_until(start_ns))
    }

    /// Returns the stretch from the end of the last pause that has begun by then to the start of the
    /// next.
    pub fn gap_at(&self, time_ns: i64) -> Range<i64> {
        let (begun, later) = self.0.split_at(
            self.0
                .partition_point(|entry| entry.pause.start_ns <= time_ns),
        );
        begun.last().map_or(i64::MIN, |entry| entry.pause.end_ns)
            ..later.first().map_or(i64::MAX, |entry| entry.pause.start_ns)
    }

    fn paused_until(&self, time_ns: i64) -> i64 {
        let started = &self.0[..self
            .0
            .partition_point(|entry| entry.pause.start_ns < time_ns)];
        started
            .last()
            .map_or(0, |entry| entry.paused_until(time_ns))
    }
}

impl Entry {
    /// All paused time up to a moment that lies after this pause's start, and before the next
    /// one's.
    fn paused_until(&self, time_ns: i64) -> i64 {
        self.paused_before_ns + (time_ns.min(self.pause.end_ns) - self.pause.start_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_two_pauses_share_is_taken_off_once() {
        let pauses =
            [(40, 50), (10, 20), (15, 30)].map(|(start_ns, end_ns)| Pause { start_ns, end_ns });
        let pauses = Pauses::new(pauses.into());
        assert_eq!(pauses.recorded_ns(0, 100), 70);
        assert_eq!(pauses.recorded_ns(25, 45), 10);
        assert_eq!(pauses.recorded_ns(12, 28), 0);
    }
}
