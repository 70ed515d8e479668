//! The ops that await their stamps, in the order of each stream.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cell::{OVERWRITTEN, StampCell};
use super::op::{Op, StampSource};
use crate::sources::shared::api::ops::MAX_PENDING;

type Queue = VecDeque<(u64, Rc<StampCell>)>;

#[derive(Default)]
pub struct Pending {
    /// Whether kernels are recorded once for each tile.
    pub per_tile: bool,
    /// The serial and the cell of each stream's ops. An entry stays for a while after its op has
    /// gone.
    streams: FxHashMap<u64, Queue>,
    entries: usize,
    last_serial: u64,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    pub fn is_full(&self) -> bool {
        self.entries >= MAX_PENDING
    }

    /// Puts an op in line for `cell`, and returns its serial.
    pub fn add(&mut self, cell: &Rc<StampCell>, op: Op) -> u64 {
        self.last_serial += 1;
        self.entries += 1;
        self.streams
            .entry(op.stream)
            .or_default()
            .push_back((self.last_serial, cell.clone()));
        let source = StampSource {
            is_doubtful: cell.is_stale.take(),
            ..StampSource::default()
        };
        cell.waiting.borrow_mut().push_back(Op {
            serial: self.last_serial,
            source,
            ..op
        });
        self.last_serial
    }

    /// Notes that the driver has taken the op.
    pub fn confirm(&self, stream: u64, serial: u64) {
        let entry = self
            .streams
            .get(&stream)
            .and_then(|queue| queue.iter().rfind(|entry| entry.0 <= serial));
        entry.inspect(|(_, cell)| cell.is_in_append.set(false));
    }

    /// Takes back an op that the driver refused.
    pub fn remove(&mut self, stream: u64, serial: u64) -> Option<Rc<StampCell>> {
        let queue = self.streams.get_mut(&stream)?;
        let (_, cell) = queue.remove(
            queue
                .binary_search_by_key(&serial, |(serial, _)| *serial)
                .ok()?,
        )?;
        self.entries -= 1;
        let removed = cell
            .waiting
            .borrow_mut()
            .pop_back_if(|op| op.serial == serial);
        cell.is_stale
            .update(|is_stale| is_stale || removed.is_some_and(|op| op.source.is_doubtful));
        cell.is_in_append.set(false);
        Some(cell)
    }

    /// Clears a cell that is about to be overwritten, where nothing can save its stamps. An op that
    /// cannot be read now turns to its fallback, or is lost.
    pub fn evict(&mut self, cell: &StampCell) {
        cell.collect(self.per_tile);
        let Some(mut op) = cell
            .waiting
            .borrow_mut()
            .pop_back_if(|op| op.is_in_own_cell())
        else {
            return;
        };
        cell.is_stale.set(true);
        match op.fallback.take() {
            Some(slot) => _ = self.add(&slot, op),
            None => cell.lose(&op, OVERWRITTEN),
        }
    }

    pub fn undo_moves(&self, serials: &FxHashSet<u64>) {
        for (serial, cell) in self
            .streams
            .values()
            .flatten()
            .filter(|(serial, _)| serials.contains(serial))
        {
            cell.waiting
                .borrow_mut()
                .iter_mut()
                .filter(|op| op.serial == *serial)
                .for_each(Op::move_back);
        }
    }

    /// Records a queue's finished ops, until `lookahead` ops have turned out to be unfinished.
    /// Returns how many entries went.
    fn collect_queue(queue: &mut Queue, lookahead: usize, per_tile: bool) -> usize {
        let before = queue.len();
        let mut kept = Vec::new();
        while kept.len() < lookahead
            && let Some((serial, cell)) = queue.front()
        {
            if cell.holds(*serial) && !cell.is_in_append.get() {
                cell.collect(per_tile);
            }
            match cell.holds(*serial) || cell.is_in_append.get() {
                true if lookahead == 1 => break,
                true => kept.extend(queue.pop_front()),
                false => _ = queue.pop_front(),
            }
        }
        kept.into_iter()
            .rev()
            .for_each(|entry| queue.push_front(entry));
        before - queue.len()
    }

    pub fn collect_front_of(&mut self, stream: u64) {
        if let Some(queue) = self.streams.get_mut(&stream) {
            self.entries -= Self::collect_queue(queue, 1, self.per_tile);
        }
    }

    /// Records finished ops, and looks past up to `lookahead` unfinished ones in each stream, since
    /// ops may end out of order.
    pub fn collect(&mut self, lookahead: usize) {
        for queue in self.streams.values_mut() {
            self.entries -= Self::collect_queue(queue, lookahead, self.per_tile);
        }
        if lookahead > 1 {
            self.streams.retain(|_, queue| !queue.is_empty());
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &Rc<StampCell>> {
        self.streams.values().flatten().map(|(_, cell)| cell)
    }
}
