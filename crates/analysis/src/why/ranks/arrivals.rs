//! Takes from one process its part in each collective and message.
//!
//! A trace may show one collective several times: as a row of `collectives`, as a row of
//! `messages`, as a call and as a kernel. Each is kept with its [`Evidence`], and at the process's
//! end the best kinds that it has are chosen.

use std::collections::BTreeSet;

use lanescope_knowledge::api::MPI_COMM_SELF;
use lanescope_knowledge::kernels::UNKNOWN_GROUP;
use lanescope_model::{Batch, Library, Message, Operation, Process, ProcessId, shared_hash};
use lanescope_spill::Keyed;
use serde::{Deserialize, Serialize};

use super::Participant;
use crate::intervals::Interval;
use crate::why::idle::gaps::Device;
use crate::why::process::places::{DeviceId, Places};

/// Names the collectives that all ranks of a group run in one order, or the messages that cannot
/// overtake each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeriesId {
    /// A hash of the series' name. It is kept as bytes, since as a number it would make a long
    /// varint.
    hash: [u8; 8],
    pub order: Order,
}

/// How the parts of a series are matched.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Order {
    /// Parts with the same sequence number belong together.
    Numbered,
    /// The n-th on one rank is the n-th on the others.
    Counted,
    /// Parts are counted too, but the trace does not say which ranks form the group.
    CountedWithoutGroup,
    /// The n-th send is the n-th receive.
    Messages,
}

impl SeriesId {
    fn new(name: impl std::hash::Hash, order: Order) -> Self {
        Self {
            hash: shared_hash(name).to_le_bytes(),
            order,
        }
    }

    /// The series of the calls or kernels that have this name.
    pub fn named(name: &str) -> Self {
        Self::new(
            name,
            if name.starts_with(UNKNOWN_GROUP) {
                Order::CountedWithoutGroup
            } else {
                Order::Counted
            },
        )
    }
}

/// Where in the trace an arrival was seen.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    /// A row of `collectives`.
    Collective,
    /// A row of `messages` that is a collective, and that no row of `collectives` gives the times
    /// of.
    CollectiveMessage,
    Send,
    Receive,
    /// A span or a kernel, known by its name.
    Name,
    /// The span of an MPI call, known by its name.
    MpiCallName,
    /// A kernel that a graph replayed. Only its capture is a row of `collectives`.
    ReplayedKernel,
}

impl Evidence {
    /// Whether it comes from a row of `messages`. Those are matched by counting from the program's
    /// start.
    pub fn is_message(self) -> bool {
        matches!(self, Self::CollectiveMessage | Self::Send | Self::Receive)
    }
}

/// One process's part in one collective or message.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Arrival {
    pub series: SeriesId,
    pub process: ProcessId,
    pub device: Option<DeviceId>,
    pub evidence: Evidence,
    /// Its place in the series: its sequence number, or else the time at which it began.
    pub position: i64,
    /// The time at which the rank began to wait. For a non-blocking call, that is the start of the
    /// call that waits for it.
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Keyed for Arrival {
    type Key = (SeriesId, ProcessId, Option<DeviceId>, i64);

    fn key(&self) -> Self::Key {
        (self.series, self.process, self.device, self.position)
    }
}

/// Collects the arrivals of one process.
#[derive(Default)]
pub struct ArrivalLog {
    /// The arrivals of the latest batch, for the caller to take.
    pub rows: Vec<Arrival>,
    /// The kinds of evidence that the process has shown, for each device and for the host.
    seen: BTreeSet<(Option<DeviceId>, Evidence)>,
    process: ProcessId,
    /// The process's rank in MPI, if the trace has its communicators.
    mpi_rank: Option<u32>,
    /// Whether the process's MPI collectives are also rows of `collectives`, with sequence numbers.
    has_mpi_numbers: bool,
    has_pauses: bool,
}

impl ArrivalLog {
    /// Begins a batch, with the rows of its `collectives` and `messages`.
    pub fn begin(&mut self, batch: &Batch, process: &Process, places: &mut Places) {
        self.rows.clear();
        self.process = batch.process;
        self.mpi_rank = self.mpi_rank.or(batch
            .communicators
            .first()
            .map(|communicator| communicator.rank));
        self.has_pauses |= !batch.pauses.is_empty();
        for row in &batch.collectives {
            self.has_mpi_numbers |= row.library == Library::Mpi;
            let has_peers =
                row.operation != Operation::Create && row.member.is_none_or(|(_, size)| size > 1);
            if has_peers
                && let Some((sequence, (start_ns, end_ns))) = row.sequence.zip(row.active_ns())
            {
                self.rows.push(Arrival {
                    series: SeriesId::new(&row.communicator, Order::Numbered),
                    process: self.process,
                    device: row
                        .on_device
                        .as_ref()
                        .map(|(device, ..)| places.device(device)),
                    evidence: Evidence::Collective,
                    position: sequence as i64,
                    start_ns,
                    end_ns,
                });
            }
        }
        let rank = self.mpi_rank.or(process.rank);
        for message in batch
            .messages
            .iter()
            .filter(|message| &*message.communicator != MPI_COMM_SELF)
        {
            self.rows.extend(self.of_message(message, rank));
        }
        self.seen
            .extend(self.rows.iter().map(|row| (row.device, row.evidence)));
    }

    /// Returns the arrival of a row of `messages`, unless it cannot be matched or is known in a
    /// better way.
    fn of_message(&self, message: &Message, rank: Option<u32>) -> Option<Arrival> {
        let Message {
            communicator,
            operation,
            tag,
            ..
        } = message;
        let route =
            |from: u32, to: u32| SeriesId::new((communicator, tag, from, to), Order::Messages);
        let peer = message.peer.filter(|_| !message.cancelled);
        let (series, evidence) = match operation {
            Operation::Free => return None,
            Operation::Send => (route(rank?, peer?), Evidence::Send),
            Operation::Receive => (route(peer?, rank?), Evidence::Receive),
            // Numbers match a blocking collective whatever a pause or a window has left out.
            _ if self.has_mpi_numbers
                && message.wait.is_none()
                && *operation != Operation::Create =>
            {
                return None;
            }
            _ => (
                SeriesId::new((communicator, operation.name()), Order::Counted),
                Evidence::CollectiveMessage,
            ),
        };
        Some(Arrival {
            series,
            process: self.process,
            device: None,
            evidence,
            position: message.start_ns,
            start_ns: message.blocked_from_ns(),
            end_ns: message.end_ns,
        })
    }

    /// Adds a call, or with a device a kernel, whose name says that it is a collective.
    pub fn add_named(
        &mut self,
        series: SeriesId,
        device: Option<DeviceId>,
        evidence: Evidence,
        Interval { start_ns, end_ns }: Interval,
    ) {
        // Where the messages are known, the spans of their calls would count them again.
        if evidence != Evidence::MpiCallName || self.mpi_rank.is_none() {
            self.seen.insert((device, evidence));
            let process = self.process;
            self.rows.push(Arrival {
                series,
                process,
                device,
                evidence,
                position: start_ns,
                start_ns,
                end_ns,
            });
        }
    }

    /// Ends the process, and chooses the evidence that counts. Returns one participant for each
    /// device that ran collectives, or else one for the host.
    pub fn into_participants(
        self,
        process: &Process,
        devices: &[Device],
        places: &Places,
    ) -> Vec<Participant> {
        let uses_devices = self.seen.iter().any(|(device, _)| device.is_some());
        let has_numbered_kernels = self
            .seen
            .iter()
            .any(|(device, evidence)| device.is_some() && *evidence == Evidence::Collective);
        let counts = |(device, evidence): &(Option<DeviceId>, Evidence)| match evidence {
            _ if device.is_some() != uses_devices => false,
            Evidence::Name => !has_numbered_kernels,
            Evidence::MpiCallName => self.mpi_rank.is_none(),
            _ => true,
        };
        let chosen: Vec<_> = self.seen.iter().copied().filter(counts).collect();
        let participant = |chosen: &[(Option<DeviceId>, Evidence)]| {
            let (device, _) = chosen[0];
            let own = devices
                .iter()
                .find(|candidate| Some(candidate.name) == device);
            Participant {
                process: process.id,
                start_ns: process.start_ns,
                end_ns: process.end_ns,
                rank: self.mpi_rank.or(process.rank),
                device: device.map(|device| (device, places.device_text(device).into())),
                evidence: chosen.iter().map(|(_, evidence)| *evidence).collect(),
                has_window: process.kept_from_ns.is_some(),
                has_pauses: self.has_pauses,
                unhidden_ns: own.map_or(0, |device| device.unhidden_communication_ns),
            }
        };
        chosen
            .chunk_by(|one, next| one.0 == next.0)
            .map(participant)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_from_a_graph_counts_beside_the_numbered_ones() {
        let mut places = Places::default();
        let device = Some(places.device("0"));
        let mut arrivals = ArrivalLog::default();
        arrivals.seen.insert((device, Evidence::Collective));
        for evidence in [Evidence::Name, Evidence::ReplayedKernel] {
            arrivals.add_named(
                SeriesId::named("ncclDevKernel_AllReduce"),
                device,
                evidence,
                Interval {
                    start_ns: 0,
                    end_ns: 1,
                },
            );
        }
        let participants = arrivals.into_participants(&Process::default(), &[], &places);
        assert!(participants[0].evidence == [Evidence::Collective, Evidence::ReplayedKernel]);
    }
}
