//! The ops that await their stamps, in the order of each stream.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cell::{Cell, OVERWRITTEN};
use super::op::{Lookout, Op};
use crate::sources::shared::api::ops::MAX_PENDING;

type Queue = VecDeque<(u64, Rc<Cell>)>;

#[derive(Default)]
pub struct Pending {
    pub per_tile: bool,
    /// Each op's serial and cell. An entry stays for a while after its op has gone.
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

    /// Returns the op's serial.
    pub fn add(&mut self, cell: &Rc<Cell>, op: Op) -> u64 {
        self.last_serial += 1;
        self.entries += 1;
        self.streams
            .entry(op.stream)
            .or_default()
            .push_back((self.last_serial, cell.clone()));
        let lookout = Lookout {
            is_doubtful: cell.is_stale.take(),
            ..Lookout::default()
        };
        cell.waiting.borrow_mut().push_back(Op {
            serial: self.last_serial,
            lookout,
            ..op
        });
        self.last_serial
    }

    /// The driver has taken the op.
    pub fn confirm(&self, stream: u64, serial: u64) {
        let entry = self
            .streams
            .get(&stream)
            .and_then(|queue| queue.iter().rfind(|entry| entry.0 <= serial));
        entry.inspect(|(_, cell)| cell.is_in_append.set(false));
    }

    /// Takes back an op that the driver refused.
    pub fn remove(&mut self, stream: u64, serial: u64) -> Option<Rc<Cell>> {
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
            .update(|is_stale| is_stale || removed.is_some_and(|op| op.lookout.is_doubtful));
        cell.is_in_append.set(false);
        Some(cell)
    }

    /// The cell is about to be overwritten, and nothing can save its stamps. An op that cannot be read now
    /// turns to its fallback, or is lost.
    pub fn evict(&mut self, cell: &Cell) {
        cell.collect(self.per_tile);
        let Some(mut op) = cell.waiting.borrow_mut().pop_back_if(|op| op.is_at_home()) else {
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

    /// Records finished ops until `patience` have turned out not to be, and returns how many entries went.
    fn collect_queue(queue: &mut Queue, patience: usize, per_tile: bool) -> usize {
        let (before, mut kept) = (queue.len(), Vec::new());
        while kept.len() < patience
            && let Some((serial, cell)) = queue.front()
        {
            if cell.holds(*serial) && !cell.is_in_append.get() {
                cell.collect(per_tile);
            }
            match cell.holds(*serial) || cell.is_in_append.get() {
                true if patience == 1 => break,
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

    /// `patience` is for each stream. Ops may end out of order, so the first that runs on is not the last word.
    pub fn collect(&mut self, patience: usize) {
        for queue in self.streams.values_mut() {
            self.entries -= Self::collect_queue(queue, patience, self.per_tile);
        }
        if patience > 1 {
            self.streams.retain(|_, queue| !queue.is_empty());
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &Rc<Cell>> {
        self.streams.values().flatten().map(|(_, cell)| cell)
    }
}
