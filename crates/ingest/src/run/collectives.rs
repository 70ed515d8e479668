//! Turns the records of collectives into rows, and joins those that only queue work to their device
//! ops.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanescope_format::record::collective::{self, Member, Outcome};
use lanescope_format::record::mpi::CommunicatorId;
use rustc_hash::FxHashMap;

use lanescope_model::{Collective, DeviceOp, Library, SiteRef};

/// No program has more collectives queued at once, so beyond this the oldest must have lost their
/// ops.
const MAX_WAITING: usize = 100_000;

/// A device, and when work began and ended on it.
type OnDevice = (Arc<str>, i64, i64);

/// The call or the group of calls that a thread is in.
#[derive(Default)]
struct OnThread {
    open: Option<(Member, Collective)>,
    grouped: Vec<(Member, Collective)>,
    /// The correlations of the launches since the call or group began.
    launches: Vec<u64>,
    /// The correlations of those launches that are known to be each member's kernels.
    kernels: FxHashMap<Member, Vec<u64>>,
}

/// One member's collectives in one group, which wait for the ops that do their work.
struct Queued {
    rows: Vec<Collective>,
    /// The correlations of the ops that have not come.
    awaited: Vec<u64>,
    on_device: Option<OnDevice>,
}

impl Queued {
    /// NCCL does not say which kernel does which of a group's collectives, so each lasts for all of
    /// them.
    fn add_op(&mut self, op: Option<OnDevice>) {
        self.on_device = self.on_device.take().into_iter().chain(op).reduce(
            |(device, start_ns, end_ns), later| {
                (device, start_ns.min(later.1), end_ns.max(later.2))
            },
        );
    }

    fn into_rows(self) -> impl Iterator<Item = Collective> {
        let on_device = self.on_device.filter(|_| self.awaited.is_empty());
        self.rows.into_iter().map(move |row| Collective {
            on_device: on_device.clone(),
            ..row
        })
    }
}

#[derive(Default)]
pub struct Collectives {
    threads: BTreeMap<u32, OnThread>,
    /// The collectives that wait for ops, under numbers that rise, so that the oldest is first.
    queued: BTreeMap<u64, Queued>,
    last_queued: u64,
    /// The keys in `queued` of the collectives that wait for each correlation.
    waiting_for: FxHashMap<u64, Vec<u64>>,
    /// The launches of calls that have not returned yet, each with its op if that has come already.
    early: FxHashMap<u64, Option<OnDevice>>,
    last_name: Option<(CommunicatorId, Arc<str>)>,
}

impl Collectives {
    pub fn begin(
        &mut self,
        tid: u32,
        record: collective::Collective,
        location: SiteRef,
        start_ns: i64,
        rows: &mut Vec<Collective>,
    ) {
        let collective::Collective {
            library,
            operation,
            communicator: id,
            sequence,
            member,
            peer,
            bytes,
            ..
        } = record;
        self.last_name.take_if(|(last, _)| *last != id);
        let communicator = self
            .last_name
            .get_or_insert_with(|| (id, library.name_of(id).into()))
            .1
            .clone();
        let row = Collective {
            tid,
            library,
            operation,
            communicator,
            sequence,
            member,
            peer,
            bytes,
            location,
            start_ns,
            end_ns: start_ns,
            blocking: library != Library::Nccl,
            on_device: None,
            unfinished: true,
        };
        let interrupted = self
            .threads
            .entry(tid)
            .or_default()
            .open
            .replace((Member::of(&record), row));
        rows.extend(interrupted.map(|(_, row)| row));
    }

    pub fn note_launch(&mut self, tid: u32, correlation: u64) {
        if let Some(thread) = self
            .threads
            .get_mut(&tid)
            .filter(|thread| thread.launches.len() < MAX_WAITING)
        {
            thread.launches.push(correlation);
            self.early.insert(correlation, None);
        }
    }

    /// Notes that the thread's last launch is a kernel of this member's.
    pub fn note_kernel(&mut self, tid: u32, correlation: u64, member: Member) {
        if let Some(thread) = self
            .threads
            .get_mut(&tid)
            .filter(|thread| thread.launches.last() == Some(&correlation))
        {
            thread.kernels.entry(member).or_default().push(correlation);
        }
    }

    /// Notes that a launch will have no op, because it failed or went into a graph.
    pub fn note_void(&mut self, correlation: u64, rows: &mut Vec<Collective>) {
        self.early.remove(&correlation);
        self.settle(correlation, None, rows);
    }

    pub fn end(
        &mut self,
        tid: u32,
        outcome: Outcome,
        bytes: Option<u64>,
        end_ns: i64,
        rows: &mut Vec<Collective>,
    ) {
        let Some(mut thread) = self.threads.remove(&tid) else {
            return;
        };
        if let Some((member, row)) = thread.open.take() {
            let blocking = outcome == Outcome::Done;
            thread.grouped.push((
                member,
                Collective {
                    end_ns,
                    blocking,
                    bytes: row.bytes.or(bytes),
                    ..row
                },
            ));
        }
        if outcome == Outcome::Grouped && thread.grouped.len() < MAX_WAITING {
            self.threads.insert(tid, thread);
            return;
        }
        let mut by_member: Vec<(Member, Vec<Collective>)> = Vec::new();
        for (member, row) in thread.grouped {
            let row = Collective {
                unfinished: outcome == Outcome::Failed,
                ..row
            };
            if outcome != Outcome::Started || row.library != Library::Nccl {
                rows.push(row);
            } else if let Some((_, own)) = by_member.iter_mut().rfind(|(known, _)| *known == member)
            {
                own.push(row);
            } else {
                by_member.push((member, vec![row]));
            }
        }
        // A communicator of one rank copies its data, with no kernel. Whatever sets a communicator
        // up comes earlier.
        let last_launch = thread
            .launches
            .iter()
            .rfind(|correlation| self.early.contains_key(correlation));
        let only_members_work = last_launch
            .copied()
            .filter(|_| by_member.len() == 1 && thread.kernels.is_empty());
        for (member, own) in by_member {
            let kernels = thread
                .kernels
                .remove(&member)
                .unwrap_or_else(|| Vec::from_iter(only_members_work));
            self.queue(own, &kernels, rows);
        }
        for correlation in thread.launches {
            self.early.remove(&correlation);
        }
    }

    fn queue(
        &mut self,
        collectives: Vec<Collective>,
        launches: &[u64],
        rows: &mut Vec<Collective>,
    ) {
        let mut queued = Queued {
            rows: collectives,
            awaited: Vec::new(),
            on_device: None,
        };
        for correlation in launches {
            match self.early.get(correlation) {
                Some(None) => queued.awaited.push(*correlation),
                Some(op) => queued.add_op(op.clone()),
                None => {}
            }
        }
        if queued.awaited.is_empty() {
            return rows.extend(queued.into_rows());
        }
        self.last_queued += 1;
        for correlation in &queued.awaited {
            self.waiting_for
                .entry(*correlation)
                .or_default()
                .push(self.last_queued);
        }
        self.queued.insert(self.last_queued, queued);
        if self.queued.len() > MAX_WAITING
            && let Some((_, oldest)) = self.queued.pop_first()
        {
            oldest
                .awaited
                .iter()
                .for_each(|correlation| _ = self.waiting_for.remove(correlation));
            rows.extend(oldest.into_rows());
        }
    }

    #[inline]
    pub fn note_op(&mut self, op: &DeviceOp, rows: &mut Vec<Collective>) {
        let Some(correlation) = op
            .correlation
            .filter(|_| !self.queued.is_empty() || !self.early.is_empty())
        else {
            return;
        };
        let on_device = Some((op.device.clone(), op.start_ns, op.end_ns));
        self.early
            .entry(correlation)
            .and_modify(|early| early.clone_from(&on_device));
        self.settle(correlation, on_device, rows);
    }

    fn settle(&mut self, correlation: u64, op: Option<OnDevice>, rows: &mut Vec<Collective>) {
        for number in self.waiting_for.remove(&correlation).into_iter().flatten() {
            let Some(queued) = self.queued.get_mut(&number) else {
                continue;
            };
            queued.awaited.retain(|awaited| *awaited != correlation);
            queued.add_op(op.clone());
            if queued.awaited.is_empty() {
                rows.extend(
                    self.queued
                        .remove(&number)
                        .into_iter()
                        .flat_map(Queued::into_rows),
                );
            }
        }
    }

    pub fn finish(self, end_ns: i64, rows: &mut Vec<Collective>) {
        let in_calls = self
            .threads
            .into_values()
            .flat_map(|thread| thread.grouped.into_iter().chain(thread.open));
        rows.extend(in_calls.map(|(_, row)| Collective {
            end_ns: end_ns.max(row.end_ns),
            ..row
        }));
        let never_done = self.queued.into_values().flat_map(Queued::into_rows);
        rows.extend(never_done.map(|row| Collective {
            unfinished: true,
            ..row
        }));
    }
}
