//! The open spans of one track. Items come by their start, the longer first.
//!
//! A marker is cut where a span around it ends, and where a call begins that will outlast it. It
//! then goes on as a new piece. A marker typically begins inside `push_range` and ends inside
//! `pop_range`, and the slivers within those two calls are noise. So a piece is entered only once
//! it is clear that it is worth keeping.

use std::io;

use super::{Item, Kind, Listener};

/// A shorter piece is left out if it holds nothing, and only leads out of a call or into one.
const SLIVER_NS: i64 = 1_000_000;
/// A marker that this many others would cut moves aside, or pieces would grow as their square.
const MAX_CROSSINGS: usize = 8;
/// How far up the stack those crossings are looked for.
const MAX_SPANS_SEARCHED: usize = 8 * MAX_CROSSINGS;

/// An open call, or the open piece of a marker.
struct Open<N> {
    item: Item<N>,
    /// When this piece began.
    start_ns: i64,
    /// The earliest end among this span and all those around it.
    limit_ns: i64,
    /// The end of the innermost call, which may be this span.
    call_end_ns: i64,
    is_first: bool,
    /// The marker has gone on into the call in which it ends.
    is_trailing: bool,
}

impl<N> Open<N> {
    #[inline(always)]
    fn new(item: Item<N>) -> Self {
        Self {
            start_ns: item.start_ns,
            limit_ns: item.end_ns(),
            call_end_ns: item.end_ns(),
            is_first: true,
            is_trailing: false,
            item,
        }
    }
}

pub struct Stack<N> {
    /// The outermost span comes first.
    open: Vec<Open<N>>,
    /// How many of the open spans the listener has heard of.
    entered: usize,
}

impl<N> Default for Stack<N> {
    fn default() -> Self {
        Self {
            open: Vec::new(),
            entered: 0,
        }
    }
}

impl<N> Stack<N> {
    /// Leaves what ends before the item, and adds it. Gives it back if it has no place on this
    /// track.
    #[inline(always)]
    pub fn play(
        &mut self,
        item: Item<N>,
        listener: &mut impl Listener<N>,
    ) -> io::Result<Option<Item<N>>> {
        let start_ns = item.start_ns;
        // A point still lies within a span that ends at its time.
        self.leave_until(
            start_ns.saturating_sub((item.kind == Kind::Point).into()),
            listener,
        )?;
        if !self.has_place_for(&item) {
            return Ok(Some(item));
        }
        match item.kind {
            Kind::Marker => self.push(Open::new(item), start_ns),
            Kind::Point => {
                self.enter_all(listener)?;
                if let Some(note) = item.note {
                    listener.point(start_ns, *note)?;
                }
            }
            _ if self
                .open
                .last()
                .is_some_and(|top| top.limit_ns < item.end_ns()) =>
            {
                self.add_call_that_cuts(item, listener)?
            }
            _ => {
                self.enter_all(listener)?;
                listener.enter(start_ns, &item, true)?;
                self.push(Open::new(item), start_ns);
                self.entered += 1;
            }
        }
        Ok(None)
    }

    /// Leaves all spans that are still open.
    pub fn finish(mut self, listener: &mut impl Listener<N>) -> io::Result<()> {
        self.leave_until(i64::MAX, listener)
    }

    #[inline(always)]
    fn has_place_for(&self, item: &Item<N>) -> bool {
        match item.kind {
            Kind::Call => self
                .open
                .last()
                .is_none_or(|top| item.end_ns() <= top.call_end_ns),
            Kind::Marker => !self.crosses_many(item.end_ns()),
            Kind::Detached => false,
            Kind::Op => self.open.is_empty(),
            Kind::Point => true,
        }
    }

    fn crosses_many(&self, end_ns: i64) -> bool {
        let innermost = self.open.iter().rev().take(MAX_SPANS_SEARCHED);
        let crossings = innermost
            .take_while(|open| open.limit_ns < end_ns)
            .filter(|open| open.item.kind == Kind::Marker && open.item.end_ns() < end_ns);
        crossings.count() >= MAX_CROSSINGS
    }

    /// Adds a call that outlasts some open markers. Those go on as new pieces within the call.
    fn add_call_that_cuts(
        &mut self,
        call: Item<N>,
        listener: &mut impl Listener<N>,
    ) -> io::Result<()> {
        let start_ns = call.start_ns;
        let end_ns = call.end_ns();
        let kept = self.open.partition_point(|open| open.limit_ns >= end_ns);
        let cut = self.cut(kept, start_ns, listener)?;
        let (around, within): (Vec<_>, _) = cut
            .into_iter()
            .partition(|open| open.item.end_ns() >= end_ns);
        for open in around.into_iter().chain([Open::new(call)]) {
            self.push(open, start_ns);
        }
        self.enter_all(listener)?;
        for open in within {
            self.push(
                Open {
                    is_trailing: true,
                    ..open
                },
                start_ns,
            );
        }
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, open: Open<N>, start_ns: i64) {
        let end_ns = open.item.end_ns();
        let top = self.open.last();
        let limit_ns = top.map_or(end_ns, |top| top.limit_ns.min(end_ns));
        let call_end_ns = match open.item.kind {
            Kind::Marker => top.map_or(i64::MAX, |top| top.call_end_ns),
            _ => end_ns,
        };
        self.open.push(Open {
            start_ns,
            limit_ns,
            call_end_ns,
            ..open
        });
    }

    #[inline]
    fn enter_all(&mut self, listener: &mut impl Listener<N>) -> io::Result<()> {
        for open in &self.open[self.entered..] {
            listener.enter(open.start_ns, &open.item, open.is_first)?;
        }
        self.entered = self.open.len();
        Ok(())
    }

    /// Leaves all that ends at `time_ns` or before.
    #[inline(always)]
    fn leave_until(&mut self, time_ns: i64, listener: &mut impl Listener<N>) -> io::Result<()> {
        while let Some(top) = self.open.last().filter(|top| top.limit_ns <= time_ns) {
            let end_ns = top.limit_ns;
            if top.item.end_ns() == end_ns && self.entered == self.open.len() {
                listener.leave(end_ns, &top.item, top.is_first)?;
                self.entered -= 1;
                self.open.truncate(self.entered);
            } else {
                let kept = self.open.partition_point(|open| open.limit_ns > end_ns);
                for open in self.cut(kept, end_ns, listener)? {
                    self.push(open, end_ns);
                }
            }
        }
        Ok(())
    }

    /// Leaves all but `kept` spans. Returns the markers that go on, the outermost first.
    fn cut(
        &mut self,
        kept: usize,
        time_ns: i64,
        listener: &mut impl Listener<N>,
    ) -> io::Result<Vec<Open<N>>> {
        let mut cut = Vec::new();
        while self.open.len() > kept {
            cut.extend(
                self.leave_top(time_ns, listener)?
                    .filter(|open| open.item.end_ns() > time_ns),
            );
        }
        cut.reverse();
        Ok(cut)
    }

    fn leave_top(
        &mut self,
        time_ns: i64,
        listener: &mut impl Listener<N>,
    ) -> io::Result<Option<Open<N>>> {
        if self.entered < self.open.len() {
            let is_sliver = |top: &mut Open<N>| {
                let is_leading = top.call_end_ns == time_ns && top.item.end_ns() > time_ns;
                (is_leading || top.is_trailing) && time_ns - top.start_ns < SLIVER_NS
            };
            if let Some(sliver) = self.open.pop_if(is_sliver) {
                return Ok(Some(sliver));
            }
            self.enter_all(listener)?;
        }
        let Some(top) = self.open.pop() else {
            return Ok(None);
        };
        self.entered -= 1;
        listener.leave(time_ns, &top.item, top.is_first)?;
        Ok(Some(Open {
            is_first: false,
            ..top
        }))
    }
}
