//! Keeps times for the spans that have ended, until the span that encloses them ends too.
//!
//! A thread's spans come in the order in which they end. So what belongs to a span's descendants is
//! always at the end of the log, and a stack of depths says where it begins.

use std::vec::Drain;

use lanescope_model::Span;
use rustc_hash::FxHashMap;

/// How long a log grows before its entries are first summed.
const MIN_ENTRIES: usize = 1024;

/// Neighbouring spans of one depth, whose parent has not ended yet.
struct Level {
    depth: u32,
    start_ns: i64,
    first_entry: usize,
}

/// Some time, under a key that the caller chooses.
#[derive(Clone, Copy)]
pub struct Entry {
    pub key: u64,
    pub time_ns: i64,
}

/// The log of one thread. Its length follows the number of keys, and not that of the spans.
#[derive(Default)]
pub struct Ended {
    /// The levels go from the outermost to the innermost.
    levels: Vec<Level>,
    entries: Vec<Entry>,
    /// The entries of the latest span's descendants begin at this position.
    first_descendant: usize,
    /// How many entries were left when they were last summed.
    summed_entries: usize,
}

impl Ended {
    /// Takes note of the next span. Markers count in the depth, so they must be given too.
    #[inline]
    pub fn add(&mut self, span: &Span) {
        if self.entries.len() > MIN_ENTRIES + 4 * self.summed_entries {
            self.sum_up();
        }
        self.first_descendant = self.entries.len();
        let is_inside =
            |level: &mut Level| level.depth > span.depth && level.start_ns >= span.start_ns;
        while let Some(children) = self.levels.pop_if(is_inside) {
            self.first_descendant = children.first_entry;
        }
        match self.levels.last_mut() {
            Some(siblings) if siblings.depth >= span.depth => siblings.depth = span.depth,
            _ => self.levels.push(Level {
                depth: span.depth,
                start_ns: span.start_ns,
                first_entry: self.first_descendant,
            }),
        }
    }

    /// Adds an entry for the latest span.
    #[inline]
    pub fn push(&mut self, key: u64, time_ns: i64) {
        self.entries.push(Entry { key, time_ns });
    }

    /// Removes the entries of the latest span and of its descendants.
    #[inline]
    pub fn take_latest(&mut self) -> Drain<'_, Entry> {
        self.entries.drain(self.first_descendant..)
    }

    /// Whether the latest span was an outermost one, so that no later span can ask for any entry.
    pub fn is_finished(&self) -> bool {
        self.levels.last().is_none_or(|level| level.depth == 0)
    }

    /// Sums the entries that have the same key and level. They will all go to one parent.
    #[cold]
    fn sum_up(&mut self) {
        let old = std::mem::take(&mut self.entries);
        let mut sums = FxHashMap::<u64, i64>::default();
        let mut levels = self.levels.iter_mut().peekable();
        while let Some(level) = levels.next() {
            let end = levels.peek().map_or(old.len(), |next| next.first_entry);
            let first = std::mem::replace(&mut level.first_entry, self.entries.len());
            for entry in &old[first..end] {
                let sum = sums.entry(entry.key).or_default();
                *sum = sum.saturating_add(entry.time_ns);
            }
            let summed = sums.drain().map(|(key, time_ns)| Entry { key, time_ns });
            self.entries.extend(summed);
        }
        self.summed_entries = self.entries.len();
    }
}

/// The logs of a process's threads.
#[derive(Default)]
pub struct Logs(FxHashMap<u32, Ended>);

impl Logs {
    /// Calls `visit` with each span that nests, once that span has been added to its thread's log.
    #[inline]
    pub fn each(&mut self, spans: &[Span], mut visit: impl FnMut(&Span, &mut Ended)) {
        for of_thread in spans.chunk_by(|span, next| span.tid == next.tid) {
            let tid = of_thread[0].tid;
            let log = self.0.entry(tid).or_default();
            for span in of_thread.iter().filter(|span| !span.detached) {
                log.add(span);
                visit(span, log);
            }
            if log.is_finished() {
                self.0.remove(&tid);
            }
        }
    }
}
