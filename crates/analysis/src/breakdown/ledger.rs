//! Sums a process's time by stretch, thread and function in bounded memory, and turns the sums of
//! one row into its working and waiting time.

use std::collections::BTreeMap;
use std::io;

use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::thread_time::FunctionId;

/// With more accounts than this in memory, their sums so far go to the sorter.
const MAX_OPEN_ACCOUNTS: usize = 200_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub stretch: usize,
    pub tid: u32,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Place {
    /// The innermost call.
    Call(FunctionId),
    OutsideCalls,
    /// The function that a sample is charged to.
    Sampled(FunctionId),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Times {
    /// All the time at the place. The others are parts of it.
    pub all_ns: i64,
    pub waiting_ns: i64,
    pub ready_ns: i64,
    pub import_ns: i64,
}

impl Times {
    fn add(&mut self, other: Self) {
        self.all_ns = self.all_ns.saturating_add(other.all_ns);
        self.waiting_ns = self.waiting_ns.saturating_add(other.waiting_ns);
        self.ready_ns = self.ready_ns.saturating_add(other.ready_ns);
        self.import_ns = self.import_ns.saturating_add(other.import_ns);
    }

    fn working_ns(self) -> i64 {
        (self.all_ns.saturating_sub(self.waiting_ns))
            .saturating_sub(self.ready_ns)
            .saturating_sub(self.import_ns)
            .max(0)
    }
}

#[derive(Serialize, Deserialize)]
struct Entry(Account, Times);

impl Keyed for Entry {
    type Key = Account;

    fn key(&self) -> Account {
        self.0
    }
}

#[derive(Default)]
pub struct Ledger {
    open: FxHashMap<Account, Times>,
    closed: Sorter<Entry>,
}

impl Ledger {
    #[inline]
    pub fn at(&mut self, stretch: usize, tid: u32, place: Place) -> &mut Times {
        let account = Account {
            stretch,
            tid,
            place,
        };
        self.open.entry(account).or_default()
    }

    /// Keeps the memory bounded, so call it now and then.
    pub fn make_room(&mut self) -> io::Result<()> {
        if self.open.len() > MAX_OPEN_ACCOUNTS {
            self.close_all()?;
        }
        Ok(())
    }

    fn close_all(&mut self) -> io::Result<()> {
        let mut open = self.open.drain();
        open.try_for_each(|(account, times)| self.closed.push(Entry(account, times)))
    }

    /// Gives `visit` the sums in order of their accounts. One account may come in several parts.
    pub fn drain(mut self, mut visit: impl FnMut(Account, Times)) -> io::Result<()> {
        self.close_all()?;
        self.closed.drain(|Entry(account, times)| {
            visit(account, times);
            Ok(())
        })
    }
}

/// What is known of a thread, which decides how its working time is measured.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// It has samples, and no calls of functions.
    Samples,
    /// It is a main thread, which lives as long as its process. It works whenever it does not wait.
    Lifetime,
    /// It is known to exist only while it is in a call.
    Calls,
}

/// The sums of one row.
#[derive(Default)]
pub struct Sheet(BTreeMap<u32, FxHashMap<Place, Times>>);

/// The times of some threads, with the function that has the most of each.
#[derive(Default)]
pub struct Balance {
    pub working_ns: i64,
    pub waiting_ns: i64,
    pub ready_ns: i64,
    pub import_ns: i64,
    pub top_function: Option<(FunctionId, i64)>,
    pub top_wait: Option<(FunctionId, i64)>,
}

impl Sheet {
    pub fn add(&mut self, account: Account, times: Times) {
        let places = self.0.entry(account.tid).or_default();
        places.entry(account.place).or_default().add(times);
    }

    /// Sums the threads' work over a stretch of `length_ns`. The waiting is that of the main thread,
    /// since a pool's idle threads hold nobody up. If the main thread only waits for another that
    /// runs the program, that other one stands in for it.
    pub fn into_balance(
        self,
        main_tid: u32,
        length_ns: i64,
        evidence_of: impl Fn(u32) -> Evidence,
    ) -> Balance {
        let mut work = FxHashMap::default();
        let threads = self.0.into_iter().map(|(tid, places)| {
            let balance = balance_of(places, evidence_of(tid), length_ns, &mut work);
            (tid, balance)
        });
        let threads: Vec<_> = threads.collect();
        let working = threads.iter().map(|(_, thread)| thread.working_ns);
        let least_ns = working.clone().max().unwrap_or(0) / super::TEAM_PARTS;
        let working_ns = working.fold(0, i64::saturating_add);
        let leader = threads.into_iter().max_by_key(|(tid, thread)| {
            let is_active_main = *tid == main_tid && thread.working_ns >= least_ns;
            (is_active_main, thread.working_ns)
        });
        Balance {
            working_ns,
            top_function: largest(work),
            ..leader.map(|(_, thread)| thread).unwrap_or_default()
        }
    }
}

/// Works out one thread's times, and adds each function's working time to `work`.
fn balance_of(
    places: FxHashMap<Place, Times>,
    evidence: Evidence,
    length_ns: i64,
    work: &mut FxHashMap<FunctionId, i64>,
) -> Balance {
    let mut in_calls = Times::default();
    let mut outside_calls = Times::default();
    let mut sampled = Times::default();
    let mut waits = FxHashMap::default();
    for (place, times) in places {
        match place {
            Place::Call(_) => in_calls.add(times),
            Place::OutsideCalls => outside_calls.add(times),
            Place::Sampled(_) => sampled.add(times),
        }
        if let (Place::Sampled(function), Evidence::Samples)
        | (Place::Call(function), Evidence::Lifetime | Evidence::Calls) = (place, evidence)
        {
            let sum = work.entry(function).or_default();
            *sum = sum.saturating_add(times.working_ns());
            waits.insert(function, times.waiting_ns);
        }
    }
    let mut whole = Times {
        all_ns: 0,
        ..outside_calls
    };
    whole.add(in_calls);
    Balance {
        working_ns: match evidence {
            Evidence::Samples => sampled.working_ns(),
            Evidence::Calls => in_calls.working_ns(),
            Evidence::Lifetime => {
                whole.all_ns = length_ns;
                whole.working_ns()
            }
        },
        waiting_ns: whole.waiting_ns,
        ready_ns: whole.ready_ns,
        import_ns: whole.import_ns,
        top_function: None,
        top_wait: largest(waits),
    }
}

fn largest(times: FxHashMap<FunctionId, i64>) -> Option<(FunctionId, i64)> {
    let largest = times
        .into_iter()
        .max_by_key(|(function, time_ns)| (*time_ns, *function));
    largest.filter(|(_, time_ns)| *time_ns > 0)
}
