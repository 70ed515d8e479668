//! Groups the processes and devices that took part in collectives into the members of a job, one
//! for each rank.

use std::collections::BTreeSet;

use lanescope_model::ProcessId;
use rustc_hash::FxHashMap;

use super::arrivals::{Arrival, Evidence};
use crate::why::process::places::DeviceId;

/// A device of one process that took part in collectives, or a process that has no such device.
pub struct Participant {
    pub process: ProcessId,
    pub start_ns: i64,
    pub end_ns: i64,
    pub rank: Option<u32>,
    pub device: Option<(DeviceId, String)>,
    /// The kinds of its arrivals that count.
    pub evidence: Vec<Evidence>,
    /// Whether its oldest events were dropped.
    pub has_window: bool,
    pub has_pauses: bool,
    pub unhidden_ns: i64,
}

/// One rank of the job.
pub struct Member {
    /// Its own rank, or its place in the list where the members do not each have one.
    pub rank: u32,
    /// The processes that were this rank, one after another. There are several if the job was
    /// started again, or if a profiler wrote a file for each of its cycles.
    pub processes: Vec<ProcessId>,
    pub device: Option<String>,
    pub unhidden_ns: i64,
}

/// Where the arrivals of one participant belong.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    /// The index of the run's job, or of the profiler's cycle, that it took part in. Sequence
    /// numbers start afresh in each.
    pub attempt: usize,
    /// An index into [`Members::list`].
    pub member: usize,
}

pub struct Members {
    pub list: Vec<Member>,
    /// Whether the trace gives each member a rank, and no two the same.
    pub has_own_ranks: bool,
    /// Whether some member has lost its first messages to a window. No member's can be matched
    /// then.
    pub lacks_first_messages: bool,
    pub has_pauses: bool,
    memberships: FxHashMap<(ProcessId, Option<DeviceId>), (Membership, Vec<Evidence>)>,
}

impl Participant {
    fn identity(&self) -> (Option<u32>, Option<&str>) {
        (
            self.rank,
            self.device.as_ref().map(|(_, label)| label.as_str()),
        )
    }

    /// Whether `later` is the same rank in a later attempt.
    fn is_followed_by(&self, later: &Self) -> bool {
        self.rank.is_some() && self.identity() == later.identity() && self.end_ns <= later.start_ns
    }

    /// Returns the index in `others` of the one that ran beside it for longest, or else nearest to
    /// it in time.
    fn contemporary_among(&self, others: &[Self]) -> usize {
        let overlap_ns =
            |other: &Self| self.end_ns.min(other.end_ns) - self.start_ns.max(other.start_ns);
        (0..others.len())
            .max_by_key(|place| overlap_ns(&others[*place]))
            .unwrap_or(0)
    }
}

impl Members {
    pub fn of(mut participants: Vec<Participant>) -> Self {
        participants.sort_by(|one, other| {
            (one.identity(), one.process).cmp(&(other.identity(), other.process))
        });
        let groups: Vec<_> = participants.chunk_by(Participant::is_followed_by).collect();
        let ranks: BTreeSet<_> = groups.iter().filter_map(|group| group[0].rank).collect();
        let has_own_ranks = ranks.len() == groups.len();
        let mut members = Self {
            list: Vec::new(),
            has_own_ranks,
            lacks_first_messages: participants.iter().any(|participant| {
                participant.has_window && participant.evidence.iter().any(|kind| kind.is_message())
            }),
            has_pauses: participants
                .iter()
                .any(|participant| participant.has_pauses),
            memberships: FxHashMap::default(),
        };
        let all_attempts = groups
            .iter()
            .copied()
            .max_by_key(|group| group.len())
            .unwrap_or_default();
        for (member, group) in groups.into_iter().enumerate() {
            for (place, participant) in group.iter().enumerate() {
                // A script may run jobs of several sizes, so a high rank's first job need not be
                // the run's first.
                let is_in_all = group.len() == all_attempts.len();
                let attempt = if is_in_all {
                    place
                } else {
                    participant.contemporary_among(all_attempts)
                };
                let key = (
                    participant.process,
                    participant.device.as_ref().map(|(name, _)| *name),
                );
                members.memberships.insert(
                    key,
                    (Membership { attempt, member }, participant.evidence.clone()),
                );
            }
            let (rank, device) = group[0].identity();
            members.list.push(Member {
                rank: rank.filter(|_| has_own_ranks).unwrap_or(member as u32),
                processes: group
                    .iter()
                    .map(|participant| participant.process)
                    .collect(),
                device: device.map(String::from),
                unhidden_ns: group
                    .iter()
                    .map(|participant| participant.unhidden_ns)
                    .sum(),
            });
        }
        members
    }

    /// Returns where an arrival belongs, or `None` if it is of a kind that does not count for its
    /// process.
    pub fn membership_of(&self, arrival: &Arrival) -> Option<Membership> {
        let (membership, evidence) = self.memberships.get(&(arrival.process, arrival.device))?;
        let can_be_matched = !(self.lacks_first_messages && arrival.evidence.is_message());
        (can_be_matched && evidence.contains(&arrival.evidence)).then_some(*membership)
    }
}
