//! Turns MPI's events into messages.
//!
//! A blocking operation is one event, and takes its other time from the call around it. A
//! non-blocking one is two events, which are joined by the id of its request.

use std::io;

use lanescope_model::{Operation, Site};
use lanescope_otf2::codes::mapping;
use lanescope_otf2::meaning::{COLLECTIVES, Fact};
use lanescope_otf2::{Event, UNDEFINED};

use super::location::Location;
use super::pairs::Pairs;
use crate::collector::{MessageFacts, Name, What};

/// The name of a message's communicator, and its other facts.
type Transfer = (Name, MessageFacts);

pub struct Posted {
    tid: u32,
    time_ns: i64,
    /// What is known of the message at its start. Only a send is known so early.
    transfer: Option<Transfer>,
}

pub struct Completed {
    tid: u32,
    wait_start_ns: i64,
    time_ns: i64,
    transfer: Option<Transfer>,
    cancelled: bool,
}

/// The non-blocking operations that lack their start or their completion, by the id of the request.
pub type Requests = Pairs<u64, Posted, Completed>;

impl Location<'_, '_> {
    pub fn read_mpi(&mut self, event: Event) -> io::Result<()> {
        let now_ns = self.now_ns;
        match event {
            Event::Send {
                peer,
                comm,
                tag,
                bytes,
            } => {
                let Some((name, message)) =
                    self.transfer(Operation::Send, comm, peer, tag, [bytes, 0])
                else {
                    return Ok(());
                };
                self.add_from_now(name, What::Message(message))
            }
            Event::Recv {
                peer,
                comm,
                tag,
                bytes,
            } => {
                let transfer = self.transfer(Operation::Receive, comm, peer, tag, [0, bytes]);
                self.add_blocking(transfer, self.began_ns())
            }
            Event::CollectiveBegin {} => {
                self.reader.unpaired +=
                    u64::from(self.collective_start_ns.replace(now_ns).is_some());
                Ok(())
            }
            Event::CollectiveEnd {
                operation,
                comm,
                root,
                sent,
                received,
            } => {
                let transfer = self.collective(operation, comm, root, [sent, received]);
                let start_ns = self.collective_start_ns.take().unwrap_or(self.began_ns());
                self.add_blocking(transfer, start_ns)
            }
            Event::Isend {
                peer,
                comm,
                tag,
                bytes,
                request,
            } => {
                let transfer = self.transfer(Operation::Send, comm, peer, tag, [bytes, 0]);
                self.post(request, transfer)
            }
            Event::IrecvRequest { request } | Event::CollectiveRequest { request } => {
                self.post(request, None)
            }
            Event::IsendComplete { request } => self.complete(request, None, false),
            Event::Irecv {
                peer,
                comm,
                tag,
                bytes,
                request,
            } => {
                let transfer = self.transfer(Operation::Receive, comm, peer, tag, [0, bytes]);
                self.complete(request, transfer, false)
            }
            Event::CollectiveComplete {
                operation,
                comm,
                root,
                sent,
                received,
                request,
            } => {
                let transfer = self.collective(operation, comm, root, [sent, received]);
                self.complete(request, transfer, false)
            }
            Event::RequestCancelled { request } => {
                // It is a receive, unless its start says otherwise.
                let communicator = self.facts.text(Fact::Communicator, self.catalog);
                let name = self
                    .reader
                    .collector
                    .name(Site::named(communicator.as_deref().unwrap_or("(unknown)")));
                self.complete(
                    request,
                    Some((name, MessageFacts::new(Operation::Receive))),
                    true,
                )
            }
            _ => Ok(()),
        }
    }

    fn transfer(
        &mut self,
        operation: Operation,
        comm: u32,
        rank: u32,
        tag: u32,
        bytes: [u64; 2],
    ) -> Option<Transfer> {
        let comm = self.local.id(mapping::COMM, comm);
        let resolved = self
            .reader
            .ranks
            .resolve(comm, rank, self.process.job.membership.as_ref());
        self.reader.undefined += u64::from(resolved.is_none());
        let ((name, peer), [sent_bytes, received_bytes]) = (resolved?, bytes);
        let tag = (tag != UNDEFINED).then_some(tag.cast_signed());
        Some((
            name,
            MessageFacts {
                peer,
                tag,
                sent_bytes,
                received_bytes,
                ..MessageFacts::new(operation)
            },
        ))
    }

    fn collective(
        &mut self,
        operation: u8,
        comm: u32,
        root: u32,
        bytes: [u64; 2],
    ) -> Option<Transfer> {
        let operation = COLLECTIVES.get(usize::from(operation));
        self.reader.without_table += u64::from(operation.is_none());
        self.transfer(*operation?, comm, root, UNDEFINED, bytes)
    }

    fn add_blocking(&mut self, transfer: Option<Transfer>, start_ns: i64) -> io::Result<()> {
        transfer.map_or(Ok(()), |(name, message)| {
            self.add(name, start_ns, self.now_ns, What::Message(message))
        })
    }

    fn post(&mut self, request: u64, transfer: Option<Transfer>) -> io::Result<()> {
        let pair = self.process.requests.start(
            request,
            Posted {
                tid: self.tid,
                time_ns: self.now_ns,
                transfer,
            },
        );
        pair.map_or(Ok(()), |pair| self.add_non_blocking(pair))
    }

    fn complete(
        &mut self,
        request: u64,
        transfer: Option<Transfer>,
        cancelled: bool,
    ) -> io::Result<()> {
        let completed = Completed {
            tid: self.tid,
            wait_start_ns: self.began_ns(),
            time_ns: self.now_ns,
            transfer,
            cancelled,
        };
        self.process
            .requests
            .end(request, completed)
            .map_or(Ok(()), |pair| self.add_non_blocking(pair))
    }

    fn add_non_blocking(&mut self, (posted, completed): (Posted, Completed)) -> io::Result<()> {
        let Some((name, message)) = posted.transfer.or(completed.transfer) else {
            return Ok(());
        };
        let wait = Some((completed.tid, completed.wait_start_ns));
        let what = What::Message(MessageFacts {
            wait,
            cancelled: completed.cancelled,
            ..message
        });
        self.add_on(posted.tid, name, posted.time_ns, completed.time_ns, what)
    }
}
