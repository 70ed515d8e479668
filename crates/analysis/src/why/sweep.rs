//! Moves through a process's time, from one change to the next, and charges each piece of each gap.

use std::io;

use lanescope_model::{Pause, Process};
use lanescope_spill::{Sorted, Sorter};

use super::cause::Cause;
use super::gaps::{Device, Gap};
use super::gather::Frame;
use super::ledger::Blame;
use super::places::{Name, Spot};
use super::rules::{self, OpenGap};
use super::threads::Threads;

const PAUSED: Blame = (
    Cause::Paused,
    Spot {
        name: Name::PAUSE,
        line: None,
    },
);

pub struct Sweep<'a> {
    frames: Sorted<Frame>,
    threads: Threads,
    /// Those that have not ended yet.
    pauses: &'a [Pause],
}

impl<'a> Sweep<'a> {
    pub fn new(frames: Sorter<Frame>, pauses: &'a [Pause], process: &Process) -> io::Result<Self> {
        Ok(Self {
            frames: frames.into_sorted()?,
            threads: Threads::new(process.pid),
            pauses,
        })
    }

    /// Returns whether recording was paused then, and when that or a thread next changes.
    fn move_to(&mut self, now_ns: i64) -> io::Result<(bool, i64)> {
        while self
            .frames
            .next_key()
            .is_some_and(|(start_ns, ..)| *start_ns <= now_ns)
            && let Some(frame) = self.frames.pop()?
        {
            self.threads.close_until(frame.start_ns);
            self.threads.open(frame);
        }
        self.threads.close_until(now_ns);
        self.pauses = &self.pauses[self.pauses.partition_point(|pause| pause.end_ns <= now_ns)..];
        let is_paused = self
            .pauses
            .first()
            .is_some_and(|pause| pause.start_ns <= now_ns);
        let changes = [
            self.frames.next_key().map(|(start_ns, ..)| *start_ns),
            self.threads.next_end_ns(),
            self.pauses.first().map(|pause| {
                if is_paused {
                    pause.end_ns
                } else {
                    pause.start_ns
                }
            }),
        ];
        Ok((
            is_paused,
            changes.into_iter().flatten().min().unwrap_or(i64::MAX),
        ))
    }

    /// Charges all of the process's time.
    pub fn over_host(
        mut self,
        process: &Process,
        mut charge: impl FnMut(Blame, i64, i64) -> io::Result<()>,
    ) -> io::Result<()> {
        let from_ns = process.recorded_from_ns();
        let mut now_ns = self
            .frames
            .next_key()
            .map_or(from_ns, |(start_ns, ..)| *start_ns);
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
            let (is_paused, change_ns) = self.move_to(now_ns)?;
            let until_ns = change_ns.min(process.end_ns);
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

    /// `charge` is told which of the devices was idle.
    pub fn over_gaps(
        mut self,
        gaps: Sorter<Gap>,
        devices: &[Device],
        mut charge: impl FnMut(usize, Blame, i64, i64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut gaps, mut open, mut leads) =
            (gaps.into_sorted()?, Vec::new(), vec![None; devices.len()]);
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
            let (is_paused, change_ns) = self.move_to(now_ns)?;
            let ends = open.iter().map(|open| open.gap.until_ns());
            let limit_ns = ends
                .chain(gaps.next_key().copied())
                .fold(change_ns, i64::min);
            for open in &mut open {
                let (device, mut from_ns) = (open.gap.device, now_ns);
                let is_start_up = devices[device]
                    .start_up
                    .is_some_and(|it| open.gap.until_ns() <= it.end_ns);
                while from_ns < limit_ns {
                    let (blame, until_ns) =
                        open.blame(&self.threads, &mut leads[device], from_ns, limit_ns);
                    let blame = match blame {
                        _ if is_paused => PAUSED,
                        // With no named steps, start-up is a guess from the host's slow first round. An op that the
                        // host has queued, and that something else holds back, is no sign of that.
                        (Cause::WaitingForStream | Cause::Unknown, _)
                            if open.is_held_back() && devices[device].steps.is_none() =>
                        {
                            blame
                        }
                        (_, spot) if is_start_up => (Cause::StartUp, spot),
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
