//! Finds which rank the others waited for.
//!
//! A collective cannot finish until its last rank has entered it, so the early ranks wait for that
//! one. `arrivals` notes when each process entered and left each collective and message, `members`
//! says which processes are one rank, `matching` brings together the ranks' parts in each
//! collective, and `waits` sums who waited for whom. Every row goes through an external sort, so
//! the answer does not depend on how many ranks, collectives or messages there are.

mod arrivals;
mod matching;
mod meetings;
mod members;
mod waits;

use std::io;

use lanescope_model::ProcessId;
use lanescope_spill::Sorter;

pub use self::arrivals::{Arrival, ArrivalLog, Evidence, SeriesId};
use self::matching::Matcher;
pub use self::meetings::{Attendance, Meetings, Stage};
use self::members::Members;
pub use self::members::Participant;
use super::Rank;
use super::windows::Windows;
use crate::last::Absence;

/// What comparing the ranks has shown. It is empty for a trace with fewer than two.
#[derive(Default)]
pub struct Matching {
    pub ranks: Vec<Rank>,
    /// The rank that caused the most waiting, if any did.
    pub culprit: Option<Culprit>,
    pub notes: Vec<String>,
    pub meetings: Meetings,
}

pub struct Culprit {
    pub rank: u32,
    pub processes: Vec<ProcessId>,
    /// The device that runs its collectives, or `None` if the host does.
    pub device: Option<String>,
    /// The times at which another rank was waiting for it.
    pub lateness: Windows,
}

impl Matching {
    pub fn of(
        participants: Vec<Participant>,
        arrivals: Sorter<Arrival>,
        absences: &[Absence],
    ) -> io::Result<Self> {
        let members = Members::of(participants);
        if members.list.len() < 2 {
            return Ok(Self::default());
        }
        let mut matcher = Matcher::new(&members);
        matcher.match_all(arrivals)?;
        absences
            .iter()
            .try_for_each(|absence| matcher.add_absence(absence))?;
        let notes = matcher.notes();
        let meetings = match matcher.are_clocks_apart() {
            true => Meetings::default(),
            false => std::mem::take(&mut matcher.meetings),
        };
        let (ranks, lateness) = matcher.waits.sum_up()?;
        let worst = ranks
            .iter()
            .enumerate()
            .max_by_key(|(_, rank)| rank.caused_wait_ns);
        let culprit = match worst.filter(|(_, rank)| rank.caused_wait_ns > 0) {
            Some((index, rank)) => Some(Culprit {
                rank: rank.rank,
                processes: members.list[index].processes.clone(),
                device: members.list[index].device.clone(),
                lateness: lateness.of(index)?,
            }),
            None => None,
        };
        Ok(Self {
            ranks,
            culprit,
            notes,
            meetings,
        })
    }
}
