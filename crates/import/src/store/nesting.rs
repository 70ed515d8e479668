//! Nests one thread's spans. They go in by start, the longer first, and come out by end. Other tools' spans
//! may half overlap, and then neither encloses the other.

use lanescope_trace::SpanKind;
use rustc_hash::FxHashMap;

use super::names::{Name, Names};
use super::rows::{Event, Nesting, Row, SpanFacts, What};

/// Spans beyond this are kept, but enclose nothing.
const MAX_DEPTH: usize = 1 << 14;

struct Open {
    row: Row,
    is_marker: bool,
    /// The innermost place at or around the span: in the user's code, if there is such a one.
    place: Option<Name>,
}

#[derive(Default)]
pub struct Thread {
    /// The last to end comes first.
    open: Vec<Open>,
    open_by_name: FxHashMap<Name, u32>,
    /// Starts and ends of the open calls that nest strictly.
    strict: Vec<(i64, i64)>,
}

impl Thread {
    /// Call [`Self::close_until`] with the span's start first. Returns the span with what is known so far.
    /// `duration_ns` leaves out the time in which recording was paused.
    pub fn open(
        &mut self,
        tid: u32,
        mut event: Event,
        mut span: SpanFacts,
        duration_ns: i64,
        names: &Names,
    ) -> Row {
        let Event { name, start_ns, end_ns, .. } = event;
        let is_marker = span.kind == SpanKind::Marker;
        let depth = self.open.partition_point(|open| open.row.event.end_ns >= end_ns);
        let enclosing = &mut self.open[..depth];
        if let Some(parent) = enclosing.iter_mut().rfind(|open| open.is_marker == is_marker) {
            parent.row.nesting.self_ns = (parent.row.nesting.self_ns - duration_ns).max(0);
        }

        let around = enclosing.last().and_then(|open| open.place);
        let is_users = |place: &Name| !names[*place].is_library;
        let place = span.location.filter(is_users).or(around.filter(is_users)).or(span.location).or(around);
        if matches!(span.kind, SpanKind::Api | SpanKind::Operator) {
            span.location = place;
        }
        event.what = What::Span(span);

        let namesakes = self.open_by_name.entry(name).or_default();
        *namesakes += 1;
        let recursive = *namesakes > 1;
        let misnested = !is_marker && !self.nests_strictly(start_ns, end_ns);
        let nesting = Nesting { self_ns: duration_ns, depth: depth as u32, recursive, misnested };
        self.open.insert_mut(depth, Open { row: Row { tid, event, nesting }, is_marker, place }).row
    }

    fn nests_strictly(&mut self, start_ns: i64, end_ns: i64) -> bool {
        while self.strict.pop_if(|(_, end)| *end <= start_ns).is_some() {}
        let nests = self.strict.len() < MAX_DEPTH
            && self.strict.last().is_none_or(|(start, end)| *start < start_ns && end_ns <= *end);
        self.strict.extend(nests.then_some((start_ns, end_ns)));
        nests
    }

    pub fn close_until(&mut self, time_ns: i64) -> impl Iterator<Item = Row> {
        std::iter::from_fn(move || {
            let is_full = self.open.len() > MAX_DEPTH;
            let row = self.open.pop_if(|open| is_full || open.row.event.end_ns <= time_ns)?.row;
            self.open_by_name.entry(row.event.name).and_modify(|count| *count -= 1);
            Some(row)
        })
    }
}
