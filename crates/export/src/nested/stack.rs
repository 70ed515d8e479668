//! One track's open spans. Rows come by their start, the longer first.
//!
//! A marker is cut where a span around it ends, and where a call begins that will outlast it. It then goes
//! on as a new piece. Pieces are entered only once it is clear that they are worth keeping.

use std::io;

use super::{Kind, Listener, Row};

/// An empty piece that is shorter is left out, if it only leads out of a call or into one.
const SLIVER_NS: i64 = 1_000_000;
/// A marker that would be cut by this many others moves aside, or the pieces would grow as their square.
const MAX_CROSSINGS: usize = 8;

struct Open<N> {
    row: Row<N>,
    /// Of this piece.
    start_ns: i64,
    /// The first end of this span and all those around it.
    limit_ns: i64,
    /// The end of the innermost call, which may be this one.
    call_end_ns: i64,
    is_first: bool,
    /// The marker has gone on into the call in which it ends.
    is_trailing: bool,
}

impl<N> Open<N> {
    fn new(row: Row<N>) -> Self {
        let (start_ns, end_ns) = (row.start_ns, row.end_ns());
        Self {
            row,
            start_ns,
            limit_ns: end_ns,
            call_end_ns: end_ns,
            is_first: true,
            is_trailing: false,
        }
    }
}

pub struct Stack<'a, N, L> {
    listener: &'a mut L,
    open: Vec<Open<N>>,
    /// How many of the open ones the listener has heard of.
    entered: usize,
}

impl<'a, N, L: Listener<N>> Stack<'a, N, L> {
    pub fn new(listener: &'a mut L) -> Self {
        Self {
            listener,
            open: Vec::new(),
            entered: 0,
        }
    }

    /// Ends what lies before the row. Returns whether it has a place on this track.
    #[inline(always)]
    pub fn advance_to(&mut self, row: &Row<N>) -> io::Result<bool> {
        self.leave_until(
            row.start_ns
                .saturating_sub((row.kind == Kind::Point).into()),
        )?;
        Ok(match row.kind {
            Kind::Call => self
                .open
                .last()
                .is_none_or(|top| row.end_ns() <= top.call_end_ns),
            Kind::Marker => !self.crosses_many(row.end_ns()),
            Kind::Detached => false,
            Kind::Op => self.open.is_empty(),
            Kind::Point => true,
        })
    }

    /// For a row that [`Self::advance_to`] found a place for.
    #[inline(always)]
    pub fn add(&mut self, row: Row<N>) -> io::Result<()> {
        let start_ns = row.start_ns;
        match row.kind {
            Kind::Marker => self.push(Open::new(row), start_ns),
            Kind::Point => {
                self.enter_all()?;
                row.note
                    .map_or(Ok(()), |note| self.listener.point(start_ns, *note))?;
            }
            _ if self
                .open
                .last()
                .is_some_and(|top| top.limit_ns < row.end_ns()) =>
            {
                self.add_call_that_cuts(row)?
            }
            _ => {
                self.enter_all()?;
                self.listener.enter(start_ns, &row, true)?;
                self.push(Open::new(row), start_ns);
                self.entered += 1;
            }
        }
        Ok(())
    }

    fn crosses_many(&self, end_ns: i64) -> bool {
        const STRIDE: usize = 8 * MAX_CROSSINGS;
        let cutting = self
            .open
            .iter()
            .rev()
            .take(STRIDE)
            .take_while(|open| open.limit_ns < end_ns);
        cutting
            .filter(|open| open.row.kind == Kind::Marker && open.row.end_ns() < end_ns)
            .count()
            >= MAX_CROSSINGS
    }

    fn add_call_that_cuts(&mut self, call: Row<N>) -> io::Result<()> {
        let (start_ns, end_ns) = (call.start_ns, call.end_ns());
        let cut = self.cut(
            self.open.partition_point(|open| open.limit_ns >= end_ns),
            start_ns,
        )?;
        let (around, within): (Vec<_>, _) = cut
            .into_iter()
            .partition(|open| open.row.end_ns() >= end_ns);
        around
            .into_iter()
            .chain([Open::new(call)])
            .for_each(|open| self.push(open, start_ns));
        self.enter_all()?;
        within.into_iter().for_each(|open| {
            self.push(
                Open {
                    is_trailing: true,
                    ..open
                },
                start_ns,
            )
        });
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, open: Open<N>, start_ns: i64) {
        let end_ns = open.row.end_ns();
        let (limit_ns, call_end_ns) = self
            .open
            .last()
            .map_or((i64::MAX, i64::MAX), |top| (top.limit_ns, top.call_end_ns));
        let call_end_ns = if open.row.kind == Kind::Marker {
            call_end_ns
        } else {
            end_ns
        };
        self.open.push(Open {
            start_ns,
            limit_ns: limit_ns.min(end_ns),
            call_end_ns,
            ..open
        });
    }

    #[inline]
    fn enter_all(&mut self) -> io::Result<()> {
        for open in &self.open[self.entered..] {
            self.listener
                .enter(open.start_ns, &open.row, open.is_first)?;
        }
        self.entered = self.open.len();
        Ok(())
    }

    /// Ends all that ends at `time_ns` or before.
    #[inline(always)]
    pub fn leave_until(&mut self, time_ns: i64) -> io::Result<()> {
        while let Some(top) = self.open.last().filter(|top| top.limit_ns <= time_ns) {
            let end_ns = top.limit_ns;
            if top.row.end_ns() == end_ns && self.entered == self.open.len() {
                self.listener.leave(end_ns, &top.row, top.is_first)?;
                self.entered -= 1;
                self.open.truncate(self.entered);
            } else {
                let cut = self.cut(
                    self.open.partition_point(|open| open.limit_ns > end_ns),
                    end_ns,
                )?;
                cut.into_iter().for_each(|open| self.push(open, end_ns));
            }
        }
        Ok(())
    }

    /// Leaves all but `kept` spans. Returns the markers that go on, the outermost first.
    fn cut(&mut self, kept: usize, time_ns: i64) -> io::Result<Vec<Open<N>>> {
        let mut cut = Vec::new();
        while self.open.len() > kept {
            cut.extend(
                self.leave_top(time_ns)?
                    .filter(|open| open.row.end_ns() > time_ns),
            );
        }
        cut.reverse();
        Ok(cut)
    }

    fn leave_top(&mut self, time_ns: i64) -> io::Result<Option<Open<N>>> {
        if self.entered < self.open.len() {
            let is_sliver = |top: &mut Open<N>| {
                let is_leading = top.call_end_ns == time_ns && top.row.end_ns() > time_ns;
                (is_leading || top.is_trailing) && time_ns - top.start_ns < SLIVER_NS
            };
            if let Some(sliver) = self.open.pop_if(is_sliver) {
                return Ok(Some(sliver));
            }
            self.enter_all()?;
        }
        let Some(top) = self.open.pop() else {
            return Ok(None);
        };
        self.entered -= 1;
        self.listener.leave(time_ns, &top.row, top.is_first)?;
        Ok(Some(Open {
            is_first: false,
            ..top
        }))
    }
}
