//! Sums how long each rank waited, and for whom.
//!
//! A rank may be in several collectives and messages at once: gloo runs them on two threads, NCCL
//! on several streams, and one `MPI_Waitall` waits for many. A moment of a rank's time still counts
//! only once. It goes to the rank that was awaited first, and the next one answers for the time
//! after that one came.

use std::io;

use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::matching::Part;
use super::members::Members;
use crate::intervals::{Interval, Union};
use crate::why::Rank;
use crate::why::windows::Windows;

/// The time that one member spent in one collective, or blocked on one message.
#[derive(Serialize, Deserialize)]
struct Stay {
    member: usize,
    start_ns: i64,
    /// How long it waited for `culprit`, counted from `start_ns`.
    wait_ns: i64,
    culprit: usize,
    /// How long a collective went on after the wait. It is `None` for a message.
    transfer_ns: Option<i64>,
}

impl Keyed for Stay {
    type Key = (i64, i64);

    fn key(&self) -> Self::Key {
        (self.start_ns, self.wait_ns)
    }
}

/// A time in which some other member waited for `culprit`.
#[derive(Serialize, Deserialize)]
struct Late {
    culprit: usize,
    time: Interval,
}

impl Keyed for Late {
    type Key = i64;

    fn key(&self) -> i64 {
        self.time.start_ns
    }
}

/// The times at which each member kept others waiting.
#[derive(Default)]
pub struct Lateness(Sorter<Late>);

impl Lateness {
    fn add(&mut self, culprit: usize, start_ns: i64, end_ns: i64) -> io::Result<()> {
        if start_ns < end_ns {
            self.0.push(Late {
                culprit,
                time: Interval { start_ns, end_ns },
            })
        } else {
            Ok(())
        }
    }

    /// Returns the times at which anybody waited for `member`.
    pub fn of(self, member: usize) -> io::Result<Windows> {
        let mut windows = Windows::default();
        self.0.drain(|late| {
            if late.culprit == member {
                windows.add(late.time)
            } else {
                Ok(())
            }
        })?;
        Ok(windows)
    }
}

pub struct Waits {
    /// A row for each member, in their order. The rows get their times in [`Self::sum_up`].
    ranks: Vec<Rank>,
    stays: Sorter<Stay>,
    lateness: Lateness,
}

/// The time that one member has spent in each way so far.
#[derive(Clone, Default)]
struct Spent {
    in_collectives: Union,
    waiting_in_collectives: Union,
    waiting: Union,
}

impl Waits {
    pub fn new(members: &Members) -> Self {
        let ranks = members.list.iter().map(|member| Rank {
            rank: member.rank,
            process: member.processes[0],
            unhidden_communication_ns: member.unhidden_ns,
            ..Rank::default()
        });
        Self {
            ranks: ranks.collect(),
            stays: Sorter::default(),
            lateness: Lateness::default(),
        }
    }

    /// Takes every rank's part in one collective. The rank that entered last is the culprit.
    pub fn add_collective(&mut self, parts: &[Part]) -> io::Result<()> {
        let Some(last) = parts.iter().max_by_key(|part| part.start_ns) else {
            return Ok(());
        };
        let culprit = last.member;
        // Most waits end as the last rank comes, and the longest of those covers the others.
        let mut first_wait_ns = last.start_ns;
        for &Part {
            member,
            start_ns,
            end_ns,
            ..
        } in parts
        {
            // The root of a small broadcast is done before the last rank has come.
            let until_ns = last.start_ns.min(end_ns);
            if until_ns == last.start_ns {
                first_wait_ns = first_wait_ns.min(start_ns);
            } else {
                self.lateness.add(culprit, start_ns, until_ns)?;
            }
            self.ranks[member].collectives += 1;
            let transfer_ns = Some(end_ns - until_ns);
            self.stays.push(Stay {
                member,
                start_ns,
                wait_ns: until_ns - start_ns,
                culprit,
                transfer_ns,
            })?;
        }
        self.ranks[culprit].arrived_last +=
            u64::from(parts.iter().any(|part| part.start_ns < last.start_ns));
        self.lateness.add(culprit, first_wait_ns, last.start_ns)
    }

    pub fn add_message(&mut self, send: Part, receive: Part) -> io::Result<()> {
        for (own, other) in [(send, receive), (receive, send)] {
            self.ranks[own.member].messages += 1;
            // A send that is buffered returns before its receiver has come, and has waited for
            // nobody.
            let other_began_ns = other.position;
            if own.member != other.member
                && own.start_ns < other_began_ns
                && other_began_ns <= own.end_ns
            {
                self.stays.push(Stay {
                    member: own.member,
                    start_ns: own.start_ns,
                    wait_ns: other_began_ns - own.start_ns,
                    culprit: other.member,
                    transfer_ns: None,
                })?;
            }
        }
        Ok(())
    }

    pub fn add_absence(
        &mut self,
        culprit: usize,
        waiters: impl Iterator<Item = usize>,
        start_ns: i64,
        end_ns: i64,
    ) -> io::Result<()> {
        for member in waiters {
            self.stays.push(Stay {
                member,
                start_ns,
                wait_ns: end_ns - start_ns,
                culprit,
                transfer_ns: Some(0),
            })?;
        }
        self.lateness.add(culprit, start_ns, end_ns)
    }

    /// Adds up the stays in order of time, so that a moment in several of them counts once.
    pub fn sum_up(self) -> io::Result<(Vec<Rank>, Lateness)> {
        let Self {
            mut ranks,
            stays,
            mut lateness,
        } = self;
        let mut spent = vec![Spent::default(); ranks.len()];
        stays.drain(
            |Stay {
                 member,
                 start_ns,
                 wait_ns,
                 culprit,
                 transfer_ns,
             }| {
                let until_ns = start_ns + wait_ns;
                let spent = &mut spent[member];
                let new_ns = spent.waiting.add(start_ns, until_ns);
                ranks[culprit].caused_wait_ns =
                    ranks[culprit].caused_wait_ns.saturating_add(new_ns);
                let Some(transfer_ns) = transfer_ns else {
                    ranks[member].message_wait_ns += new_ns;
                    return lateness.add(culprit, until_ns - new_ns, until_ns);
                };
                ranks[member].wait_ns += new_ns;
                spent.waiting_in_collectives.add(start_ns, until_ns);
                spent.in_collectives.add(start_ns, until_ns + transfer_ns);
                Ok(())
            },
        )?;
        for (rank, spent) in ranks.iter_mut().zip(spent) {
            rank.transfer_ns =
                spent.in_collectives.total_ns - spent.waiting_in_collectives.total_ns;
        }
        Ok((ranks, lateness))
    }
}
