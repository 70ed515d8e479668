//! One rank's messages and collectives, as events.

use std::io;
use std::sync::Arc;

use lanescope_analysis::nesting::{Item, Playback};
use lanescope_model::{Communicator, Message, Operation};
use lanescope_otf2::meaning::{COLLECTIVES, Fact};
use lanescope_otf2::{Event, UNDEFINED};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::communicators::{Communicators, MAX_COMMUNICATORS, MAX_MEMBERS};
use super::location::Note;
use crate::left_out::{LeftOut, Rows};
use crate::locations::Owner;

/// Where a message goes, in terms that need no definition of its communicator yet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Route {
    /// The communicator's number in the [`Routes`].
    communicator: usize,
    /// The peer's rank in `MPI_COMM_WORLD`.
    peer: Option<u32>,
}

/// A communicator that has been named. Its members and its id may come later.
struct Known {
    name: Arc<str>,
    members: Option<Vec<u32>>,
    id: Option<u32>,
}

/// The communicators that one process knows.
#[derive(Default)]
pub struct Routes {
    numbers: FxHashMap<Arc<str>, usize>,
    known: Vec<Known>,
    members: usize,
    requests: u64,
    /// The number of messages whose communicator or peer is not known.
    left_out: u64,
    /// The number of rows of `communicators` that were given, whether or not they fit.
    learned: u64,
}

impl Routes {
    fn number(&mut self, name: &Arc<str>) -> Option<usize> {
        if !self.numbers.contains_key(name) && self.known.len() < MAX_COMMUNICATORS {
            self.numbers.insert(name.clone(), self.known.len());
            self.known.push(Known {
                name: name.clone(),
                members: None,
                id: None,
            });
        }
        self.numbers.get(name).copied()
    }

    pub fn learn(&mut self, communicator: &Communicator) {
        self.learned += 1;
        if let Some(number) = self
            .number(&communicator.name)
            .filter(|_| self.members < MAX_MEMBERS)
        {
            self.members += communicator.members.len();
            self.known[number].members = Some(communicator.members.clone());
        }
    }

    /// Counts the messages and communicators that were not written. Call it after the process has
    /// been written.
    pub fn count_left_out(&self, left_out: &mut LeftOut) {
        left_out.add(
            Rows::some("messages", "with no known peer or communicator"),
            self.left_out,
        );
        let defined = self.known.iter().filter(|known| known.id.is_some()).count() as u64;
        left_out.add(
            Rows::some("communicators", "beyond 131,072 of them"),
            self.learned.saturating_sub(defined),
        );
    }

    /// Gives the communicators their ids. Returns the number of the process's job.
    pub fn join(&mut self, rank: u32, times_ns: [i64; 2], all: &mut Communicators) -> usize {
        // The world comes first, so that its ranks are also their places among the locations.
        let world = self.numbers.get("MPI_COMM_WORLD").copied();
        let size = world
            .and_then(|number| self.known[number].members.as_ref())
            .map_or(0, Vec::len);
        let job = all.join(rank, size, times_ns);
        for number in world.into_iter().chain(0..self.known.len()) {
            let Known { name, members, id } = &mut self.known[number];
            *id = members
                .as_ref()
                .and_then(|members| all.id(job, name, members));
        }
        job
    }

    pub fn add(
        &mut self,
        message: &Message,
        archive: &mut Archive,
        playback: &mut Playback<Owner, Note>,
    ) -> io::Result<()> {
        let Message {
            tid,
            operation,
            peer,
            start_ns,
            end_ns,
            wait,
            cancelled,
            ..
        } = *message;
        let is_cancelled_receive = cancelled && wait.is_some() && operation == Operation::Receive;
        let has_peer = peer.is_some() || operation.is_collective() || is_cancelled_receive;
        let Some(communicator) = self.number(&message.communicator).filter(|_| has_peer) else {
            self.left_out += 1;
            return Ok(());
        };
        self.requests += u64::from(wait.is_some());
        let (first, last) = events(message, self.requests);
        let route = (!is_cancelled_receive).then_some(Route { communicator, peer });
        let note = |event, attributes: Vec<_>| Note {
            route,
            ..Note::of(event, attributes)
        };
        if let Some(event) = first {
            let after = last
                .is_none()
                .then(|| archive.number(Fact::After, end_ns.abs_diff(start_ns)));
            playback.push(
                &Owner::Thread(tid),
                Item::point(start_ns, note(event, Vec::from_iter(after))),
            )?;
        }
        let Some(event) = last else { return Ok(()) };
        let mut attributes = Vec::new();
        if wait.is_some() || operation == Operation::Receive {
            attributes
                .push(archive.number(Fact::Before, end_ns.abs_diff(message.blocked_from_ns())));
        }
        attributes.extend(
            is_cancelled_receive.then(|| archive.words(Fact::Communicator, &message.communicator)),
        );
        let item = Item::end_point(
            message.blocked_from_ns().max(start_ns),
            end_ns,
            note(event, attributes),
        );
        playback.push(&Owner::Thread(wait.map_or(tid, |wait| wait.tid)), item)
    }

    /// Fills in the communicator and the rank in it. Without them, neither event of the message is
    /// written.
    pub fn address(&mut self, mut event: Event, route: Route) -> Option<Event> {
        let address = self.resolve(route);
        if let Event::Send { comm, peer, .. }
        | Event::Isend { comm, peer, .. }
        | Event::Recv { comm, peer, .. }
        | Event::Irecv { comm, peer, .. }
        | Event::CollectiveEnd {
            comm, root: peer, ..
        }
        | Event::CollectiveComplete {
            comm, root: peer, ..
        } = &mut event
        {
            self.left_out += u64::from(address.is_none());
            (*comm, *peer) = address?;
        }
        address.and(Some(event))
    }

    fn resolve(&self, Route { communicator, peer }: Route) -> Option<(u32, u32)> {
        let Known { members, id, .. } = &self.known[communicator];
        let members = members.as_ref()?;
        let rank = match peer {
            None => UNDEFINED,
            Some(peer) if members.get(peer as usize) == Some(&peer) => peer,
            Some(peer) => members.iter().position(|member| *member == peer)? as u32,
        };
        Some(((*id)?, rank))
    }
}

/// Returns the events at the message's start and at its end, with no address yet.
fn events(message: &Message, request: u64) -> (Option<Event>, Option<Event>) {
    let Message {
        sent_bytes: sent,
        received_bytes: received,
        ..
    } = *message;
    let comm = UNDEFINED;
    let peer = UNDEFINED;
    let root = UNDEFINED;
    let tag = message.tag.map_or(UNDEFINED, i32::cast_unsigned);
    let collective = COLLECTIVES
        .iter()
        .position(|operation| *operation == message.operation)
        .map(|number| number as u8);
    let is_send = message.operation == Operation::Send;
    if message.wait.is_none() {
        return match collective {
            Some(operation) => (
                Some(Event::CollectiveBegin {}),
                Some(Event::CollectiveEnd {
                    operation,
                    comm,
                    root,
                    sent,
                    received,
                }),
            ),
            None if is_send => (
                Some(Event::Send {
                    peer,
                    comm,
                    tag,
                    bytes: sent,
                }),
                None,
            ),
            None => (
                None,
                Some(Event::Recv {
                    peer,
                    comm,
                    tag,
                    bytes: received,
                }),
            ),
        };
    }
    let (first, last) = match collective {
        Some(operation) => (
            Event::CollectiveRequest { request },
            Event::CollectiveComplete {
                operation,
                comm,
                root,
                sent,
                received,
                request,
            },
        ),
        None if is_send => (
            Event::Isend {
                peer,
                comm,
                tag,
                bytes: sent,
                request,
            },
            Event::IsendComplete { request },
        ),
        None => (
            Event::IrecvRequest { request },
            Event::Irecv {
                peer,
                comm,
                tag,
                bytes: received,
                request,
            },
        ),
    };
    (
        Some(first),
        Some(if message.cancelled && collective.is_none() {
            Event::RequestCancelled { request }
        } else {
            last
        }),
    )
}
