//! Keeps the records that tell how far a rank has come: those of each collective that has not
//! finished, and those of each communicator's last. `lanescope last` needs them however old they
//! are.

use std::collections::BTreeMap;

use lanescope_format::record::collective::Outcome;
use lanescope_format::record::mpi::CommunicatorId;
use lanescope_format::record::{Correlation, Record, Yield};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::facts::Fact;

/// The limit on the records of one call, on queued collectives, and on communicators.
const MAX_KEPT: usize = 4096;

/// The records of one call, or of one group of calls.
#[derive(Default)]
struct Calls {
    records: Vec<Fact>,
    /// The last launch among them, with the records that say whose kernel it is, until its op has
    /// finished.
    launch: Option<(Correlation, Vec<Fact>)>,
}

#[derive(Default)]
pub struct Collectives {
    /// The call that each thread is in, by its tid.
    in_calls: FxHashMap<u32, Calls>,
    /// The collectives that a device has yet to finish, by the correlation that they wait for. The
    /// oldest is the one that hangs.
    queued: BTreeMap<u64, Vec<Fact>>,
    /// Each communicator's last finished collective: its sequence number, and its first and last
    /// records.
    last: FxHashMap<CommunicatorId, (u64, [Fact; 2])>,
}

impl Collectives {
    pub fn all(&self) -> impl Iterator<Item = &Fact> {
        let in_calls = self.in_calls.values().flat_map(|calls| {
            calls
                .records
                .iter()
                .chain(calls.launch.iter().flat_map(|(_, launch)| launch))
        });
        self.last
            .values()
            .flat_map(|(_, both)| both)
            .chain(self.queued.values().flatten())
            .chain(in_calls)
    }

    pub fn add(&mut self, tid: u32, record: &Record, time: Ticks) {
        let fact = |record: &Record| Fact {
            tid,
            time,
            record: record.to_vec().into(),
        };
        match *record {
            Record::Collective(_)
            | Record::CollectiveEnd {
                outcome: Outcome::Grouped,
                ..
            } => {
                let records = &mut self.in_calls.entry(tid).or_default().records;
                records.extend((records.len() < MAX_KEPT).then(|| fact(record)));
            }
            Record::CollectiveEnd { outcome, .. } => {
                let Some(Calls {
                    mut records,
                    launch,
                }) = self.in_calls.remove(&tid)
                else {
                    return;
                };
                match launch.filter(|_| outcome == Outcome::Started && self.queued.len() < MAX_KEPT)
                {
                    Some((correlation, launch)) => {
                        records.extend(launch.into_iter().chain([fact(record)]));
                        self.queued.insert(correlation.0, records);
                    }
                    None => self.finish(records, &fact(record)),
                }
            }
            Record::ApiEnter { launch, .. } | Record::Launch(launch) => {
                if let Some((calls, correlation)) =
                    self.in_calls.get_mut(&tid).zip(launch.correlation)
                    && launch.yields != Yield::Nothing
                {
                    calls.launch = Some((correlation, vec![fact(&Record::Launch(launch))]));
                }
            }
            Record::CollectiveKernel { .. } => {
                if let Some((_, launch)) = self
                    .in_calls
                    .get_mut(&tid)
                    .and_then(|calls| calls.launch.as_mut())
                {
                    launch.push(fact(record));
                }
            }
            Record::DeviceOp { op, .. } => op
                .correlation
                .into_iter()
                .for_each(|correlation| self.settle(correlation)),
            Record::LaunchVoid(correlation) => self.settle(correlation),
            _ => {}
        }
    }

    fn settle(&mut self, correlation: Correlation) {
        self.in_calls
            .values_mut()
            .for_each(|calls| _ = calls.launch.take_if(|(own, _)| *own == correlation));
        if let Some(mut records) = self.queued.remove(&correlation.0)
            && let Some(end) = records.pop()
        {
            self.finish(records, &end);
        }
    }

    fn finish(&mut self, records: Vec<Fact>, end: &Fact) {
        let is_group = records.len() > 1;
        for begin in records {
            let Some(Record::Collective(collective)) = Record::decode(&begin.record) else {
                continue;
            };
            let (id, Some(sequence)) = (collective.communicator, collective.sequence) else {
                continue;
            };
            if self.last.len() == MAX_KEPT {
                let mut times: Vec<_> = self
                    .last
                    .values()
                    .map(|(_, [begin, _])| begin.time)
                    .collect();
                let median = *times.select_nth_unstable(MAX_KEPT / 2).1;
                self.last.retain(|_, (_, [begin, _])| begin.time > median);
            }
            if self.last.get(&id).is_none_or(|(last, _)| *last < sequence) {
                // Those of a group must not overlap, now that each stands alone.
                let end = Fact {
                    time: if is_group { begin.time } else { end.time },
                    ..end.clone()
                };
                self.last.insert(id, (sequence, [begin, end]));
            }
        }
    }
}
