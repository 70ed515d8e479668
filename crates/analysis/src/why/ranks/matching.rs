//! Brings together the ranks' parts in each collective, and the two ends of each message, one
//! series at a time.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use lanescope_model::ProcessId;
use lanescope_spill::{Cursor, List, Sorter};
use serde::{Deserialize, Serialize};

use super::arrivals::{Arrival, Evidence, Order};
use super::meetings::Meetings;
use super::members::{Members, Membership};
use super::waits::Waits;
use crate::last::Absence;

/// What matching needs of an [`Arrival`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    /// An index into [`Members::list`].
    pub member: usize,
    pub process: ProcessId,
    pub is_on_device: bool,
    /// The sequence number, or else the time at which it began.
    pub position: i64,
    pub start_ns: i64,
    pub end_ns: i64,
}

/// One side's parts in a series that have not been matched yet.
#[derive(Default)]
struct Queue {
    /// The indices of those parts in the series' list.
    ranges: VecDeque<Range<usize>>,
    len: usize,
    cursor: Cursor<Part>,
}

impl Queue {
    fn push(&mut self, index: usize) {
        match self.ranges.back_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => self.ranges.push_back(index..index + 1),
        }
        self.len += 1;
    }

    /// Returns the part that has `ahead` others before it. The queue must be longer than that.
    fn peek(&mut self, parts: &List<Part>, ahead: usize) -> io::Result<Part> {
        let index = self
            .ranges
            .iter()
            .cloned()
            .flatten()
            .nth(ahead)
            .expect("the queue is long enough");
        self.cursor.get(parts, index).copied()
    }

    fn pop(&mut self, parts: &List<Part>) -> io::Result<Part> {
        let first = self.peek(parts, 0)?;
        self.ranges[0].start += 1;
        self.ranges.pop_front_if(|range| range.start == range.end);
        self.len -= 1;
        Ok(first)
    }
}

pub struct Matcher<'a> {
    members: &'a Members,
    pub waits: Waits,
    pub meetings: Meetings,
    matched: u64,
    /// The number of matched collectives that ended on one rank before they began on another.
    disjoint: u64,
    /// The number of parts in collectives that found no match.
    lone_parts: usize,
    /// The number of sends and receives that found no match.
    lone_ends: usize,
    guesses_groups: bool,
}

impl<'a> Matcher<'a> {
    pub fn new(members: &'a Members) -> Self {
        Self {
            members,
            waits: Waits::new(members),
            meetings: Meetings::default(),
            matched: 0,
            disjoint: 0,
            lone_parts: 0,
            lone_ends: 0,
            guesses_groups: false,
        }
    }

    /// Matches every series. The arrivals come sorted by series, so only one series is held at a
    /// time. Its parts are dealt into a queue for each side, which is a rank of a collective or an
    /// end of a message, and then the queues' heads are paired.
    pub fn match_all(&mut self, arrivals: Sorter<Arrival>) -> io::Result<()> {
        let mut arrivals = arrivals.into_sorted()?;
        let mut parts = List::default();
        let mut queues = BTreeMap::<Membership, Queue>::new();
        let mut names_its_members = false;
        while let Some(arrival) = arrivals.pop()? {
            let Arrival {
                series,
                evidence,
                position,
                start_ns,
                end_ns,
                ..
            } = arrival;
            if let Some(membership) = self.members.membership_of(&arrival) {
                let side = match series.order {
                    Order::Numbered => membership,
                    Order::Counted if evidence == Evidence::CollectiveMessage => membership,
                    Order::Counted | Order::CountedWithoutGroup => Membership {
                        attempt: 0,
                        ..membership
                    },
                    Order::Messages => Membership {
                        attempt: 0,
                        member: usize::from(evidence == Evidence::Receive),
                    },
                };
                queues.entry(side).or_default().push(parts.len());
                parts.push(Part {
                    member: membership.member,
                    process: arrival.process,
                    is_on_device: arrival.device.is_some(),
                    position,
                    start_ns,
                    end_ns,
                })?;
                names_its_members = evidence == Evidence::CollectiveMessage;
            }
            if arrivals
                .next_key()
                .is_some_and(|(next, ..)| *next == series)
            {
                continue;
            }
            let mut sides: Vec<_> = std::mem::take(&mut queues).into_iter().collect();
            for sides in sides.chunk_by_mut(|(one, _), (next, _)| one.attempt == next.attempt) {
                let mut queues: Vec<_> = sides.iter_mut().map(|(_, queue)| queue).collect();
                self.guesses_groups |=
                    series.order == Order::CountedWithoutGroup && queues.len() > 2;
                match series.order {
                    Order::Numbered => self.match_by_number(&parts, &mut queues)?,
                    Order::Messages => self.match_messages(&parts, &mut queues)?,
                    // A communicator may have one member.
                    _ if queues.len() == 1 && names_its_members => {}
                    _ => self.match_by_count(&parts, &mut queues)?,
                }
            }
            parts.clear();
        }
        Ok(())
    }

    /// Pairs the parts that have the same sequence number. A collective that some rank's window or
    /// pause has left out is skipped, since it would blame the wrong rank.
    fn match_by_number(&mut self, parts: &List<Part>, queues: &mut [&mut Queue]) -> io::Result<()> {
        let mut heads = Vec::new();
        while queues.len() > 1 && queues.iter().all(|queue| queue.len > 0) {
            heads.clear();
            for queue in queues.iter_mut() {
                heads.push(queue.peek(parts, 0)?);
            }
            let sequence = heads.iter().map(|head| head.position).max();
            let is_complete = heads.iter().all(|head| Some(head.position) == sequence);
            if is_complete {
                self.add_collective(&heads)?;
            }
            for (queue, head) in queues.iter_mut().zip(&heads) {
                if is_complete || Some(head.position) < sequence {
                    queue.pop(parts)?;
                }
            }
        }
        Ok(())
    }

    /// Pairs the n-th part of each rank. A rank with more parts than the others skips ahead, as far
    /// as its surplus allows, to the part that ends nearest in time.
    fn match_by_count(&mut self, parts: &List<Part>, queues: &mut [&mut Queue]) -> io::Result<()> {
        let mut heads = Vec::new();
        while queues.len() > 1
            && let Some(shortest) = queues
                .iter_mut()
                .min_by_key(|queue| queue.len)
                .filter(|queue| queue.len > 0)
        {
            let fewest = shortest.len;
            let end_ns = shortest.peek(parts, 0)?.end_ns;
            let distance = |part: Part| part.end_ns.abs_diff(end_ns);
            heads.clear();
            for queue in queues.iter_mut() {
                let mut head = queue.pop(parts)?;
                while queue.len >= fewest && distance(queue.peek(parts, 0)?) < distance(head) {
                    head = queue.pop(parts)?;
                    self.lone_parts += 1;
                }
                heads.push(head);
            }
            self.add_collective(&heads)?;
        }
        self.lone_parts += queues.iter().map(|queue| queue.len).sum::<usize>();
        Ok(())
    }

    fn match_messages(&mut self, parts: &List<Part>, queues: &mut [&mut Queue]) -> io::Result<()> {
        while let [sends, receives] = queues
            && sends.len.min(receives.len) > 0
            // If a pause has hidden one end, each later send would be paired with the wrong
            // receive.
            && (sends.len == receives.len || !self.members.has_pauses)
        {
            let send = sends.pop(parts)?;
            let receive = receives.pop(parts)?;
            self.meetings.add_message(send, receive)?;
            self.waits.add_message(send, receive)?;
        }
        self.lone_ends += queues.iter().map(|queue| queue.len).sum::<usize>();
        Ok(())
    }

    fn add_collective(&mut self, parts: &[Part]) -> io::Result<()> {
        let last_start_ns = parts.iter().map(|part| part.start_ns).max();
        self.matched += 1;
        self.disjoint += u64::from(parts.iter().any(|part| Some(part.end_ns) < last_start_ns));
        self.meetings.add_collective(parts)?;
        self.waits.add_collective(parts)
    }

    /// Counts the wait for a rank that never came, like any other wait.
    pub fn add_absence(&mut self, absence: &Absence) -> io::Result<()> {
        let members = &self.members.list;
        let absent = absence.processes.first();
        let Some(culprit) = absent.and_then(|id| {
            members
                .iter()
                .position(|member| member.processes.contains(id))
        }) else {
            return Ok(());
        };
        let waiters = (0..members.len())
            .filter(|index| absence.waiting_ranks.contains(&members[*index].rank));
        let start_ns = absence.collective.start_ns;
        self.waits.add_absence(
            culprit,
            waiters,
            start_ns,
            start_ns.saturating_add(absence.waited_ns),
        )
    }

    /// Whether most collectives end on one rank before they begin on another.
    pub fn are_clocks_apart(&self) -> bool {
        self.disjoint > self.matched / 2
    }

    /// Returns what the user should know of the matching's guesses and leftovers.
    pub fn notes(&self) -> Vec<String> {
        let notes = [
            (
                !self.members.has_own_ranks,
                "the trace does not give each device a rank of its own, so they are numbered in order",
            ),
            (
                self.members.lacks_first_messages,
                "the oldest events were dropped, so sends, receives and non-blocking collectives are not matched",
            ),
            (
                self.guesses_groups,
                "the trace does not name the groups, so all ranks are taken for one",
            ),
            (
                self.lone_parts > 0,
                &format!(
                    "{} ops of collectives have no match on the other ranks",
                    self.lone_parts
                ),
            ),
            (
                self.lone_ends > 0,
                &format!("{} sends and receives have no match", self.lone_ends),
            ),
            (
                self.are_clocks_apart(),
                "most collectives end on one rank before they begin on another, so the ranks' clocks or \
                 groups differ, and the waits are not to be trusted",
            ),
        ];
        notes
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, note)| note.into())
            .collect()
    }
}
