//! Moves through a process's time, from one change to the next, and charges each piece of each gap.
//!
//! A change is the start or end of a span, a pause or a gap. Between two changes the threads stand
//! still, so the rules need only look at one moment.

use std::io;

use lanescope_model::{Pause, Process};
use lanescope_spill::Sorter;

use super::gaps::{Device, Gap};
use super::rules::{self, OpenGap};
use super::threads::Threads;
use crate::why::cause::Cause;
use crate::why::process::places::{Name, PlaceKey};
use crate::why::process::timeline::{Events, Timeline, What};
use crate::why::process::tree::Blame;

const PAUSED: Blame = (
    Cause::Paused,
    PlaceKey {
        name: Name::PAUSE,
        line: None,
    },
);

pub struct Sweep<'a> {
    events: Events<'a>,
    threads: Threads<'a>,
    /// The pauses that have not ended yet, in order of time.
    pauses: &'a [Pause],
}

/// The state of the recording at the time that the sweep has reached.
struct Moment {
    is_paused: bool,
    /// The time at which a span or a pause next starts or ends.
    next_change_ns: i64,
}

impl<'a> Sweep<'a> {
    pub fn new(timeline: &'a Timeline, pauses: &'a [Pause], process: &Process) -> Self {
        Self {
            events: timeline.events(),
            threads: Threads::new(&timeline.tree, process),
            pauses,
        }
    }

    /// Applies the events up to `now_ns`, and returns the time at which a thread next moves.
    fn apply_until(&mut self, now_ns: i64) -> io::Result<Option<i64>> {
        while let Some(event) = self.events.peek()? {
            let is_move = matches!(event.what, What::Enter { .. } | What::Return { .. });
            if is_move && event.time_ns > now_ns {
                return Ok(Some(event.time_ns));
            }
            self.events.pop()?;
            if is_move {
                self.threads.apply(event);
            }
        }
        Ok(None)
    }

    /// Brings the threads up to `now_ns`, which must not be earlier than in the last call.
    fn move_to(&mut self, now_ns: i64) -> io::Result<Moment> {
        let next_move_ns = self.apply_until(now_ns)?;
        self.pauses = &self.pauses[self.pauses.partition_point(|pause| pause.end_ns <= now_ns)..];
        let is_paused = self
            .pauses
            .first()
            .is_some_and(|pause| pause.start_ns <= now_ns);
        let changes = [
            next_move_ns,
            self.pauses.first().map(|pause| {
                if is_paused {
                    pause.end_ns
                } else {
                    pause.start_ns
                }
            }),
        ];
        Ok(Moment {
            is_paused,
            next_change_ns: changes.into_iter().flatten().min().unwrap_or(i64::MAX),
        })
    }

    /// Charges all of the time of a process that has no device. `charge` gets the blame, the start
    /// and the end of each piece.
    pub fn over_host(
        mut self,
        process: &Process,
        mut charge: impl FnMut(Blame, i64, i64) -> io::Result<()>,
    ) -> io::Result<()> {
        let from_ns = process.recorded_from_ns();
        let mut now_ns = self.apply_until(i64::MIN)?.unwrap_or(from_ns);
        now_ns = self
            .pauses
            .first()
            .map_or(now_ns, |pause| pause.start_ns.min(now_ns));
        now_ns = now_ns.clamp(from_ns, process.end_ns);
        charge(
            (Cause::StartUp, Name::BEFORE_FIRST_CALL.into()),
            from_ns,
            now_ns,
        )?;
        while now_ns < process.end_ns {
            let Moment {
                is_paused,
                next_change_ns,
            } = self.move_to(now_ns)?;
            let until_ns = next_change_ns.min(process.end_ns);
            charge(
                if is_paused {
                    PAUSED
                } else {
                    rules::blame_host(&self.threads)
                },
                now_ns,
                until_ns,
            )?;
            now_ns = until_ns;
        }
        Ok(())
    }

    /// Charges the gaps of all devices in one pass. `charge` gets the index of the idle device, and
    /// then the blame, the start and the end of each piece.
    pub fn over_gaps(
        mut self,
        gaps: Sorter<Gap>,
        devices: &[Device],
        mut charge: impl FnMut(usize, Blame, i64, i64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut gaps = gaps.into_sorted()?;
        let mut open = Vec::new();
        let mut leads = vec![None; devices.len()];
        let mut now_ns = i64::MIN;
        loop {
            if open.is_empty() {
                let Some(start_ns) = gaps.next_key() else {
                    return Ok(());
                };
                now_ns = *start_ns;
            }
            while gaps.next_key() == Some(&now_ns) {
                open.extend(gaps.pop()?.map(OpenGap::new));
            }
            let Moment {
                is_paused,
                next_change_ns,
            } = self.move_to(now_ns)?;
            let ends = open.iter().map(|open| open.gap.until_ns());
            let limit_ns = ends
                .chain(gaps.next_key().copied())
                .fold(next_change_ns, i64::min);
            for open in &mut open {
                let device = open.gap.device;
                let mut from_ns = now_ns;
                let is_start_up = devices[device]
                    .start_up
                    .is_some_and(|start_up| open.gap.until_ns() <= start_up.end_ns);
                while from_ns < limit_ns {
                    let (blame, until_ns) =
                        open.blame(&self.threads, &mut leads[device], from_ns, limit_ns);
                    let blame = match blame {
                        _ if is_paused => PAUSED,
                        // With no named steps, start-up is a guess from the host's slow first
                        // round. An op that the host has queued, and that something else holds
                        // back, is no sign of that.
                        (Cause::WaitingForStream | Cause::Unknown, _)
                            if open.is_held_back() && devices[device].steps.is_none() =>
                        {
                            blame
                        }
                        (_, place_key) if is_start_up => (Cause::StartUp, place_key),
                        _ => blame,
                    };
                    charge(device, blame, from_ns, until_ns)?;
                    from_ns = until_ns;
                }
            }
            now_ns = limit_ns;
            open.retain(|open| open.gap.until_ns() > now_ns);
        }
    }
}
