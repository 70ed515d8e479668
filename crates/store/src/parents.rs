//! Works out each span's parent: the innermost span of the same thread and family that encloses it.
//! Markers are one family and all calls the other, as for self times.
//!
//! A thread's spans come in the order in which they end, so a span is the parent of all spans
//! before it that have none yet and began later. Parents therefore take no room in the file, except
//! for the few that end in a later block than their children: each block has a list of those.

use lanescope_model::{Span, SpanId, SpanKind};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The spans of one thread that nest with each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Family {
    tid: u32,
    is_marker: bool,
}

impl Family {
    pub fn new(tid: u32, kind: SpanKind) -> Self {
        Self {
            tid,
            is_marker: kind == SpanKind::Marker,
        }
    }
}

/// Orders spans by when they began. Of two that began together, the outer one is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Opening {
    start_ns: i64,
    depth: u32,
}

/// A span that may be the parent of spans in an earlier block.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Encloser {
    pub id: SpanId,
    family: Family,
    opening: Opening,
}

/// A span whose parent has not come yet.
struct Orphan {
    row: usize,
    opening: Opening,
}

/// The orphans of each family, in the order in which they began.
type Orphans = FxHashMap<Family, Vec<Orphan>>;

fn adopt(orphans: &mut Vec<Orphan>, opening: Opening, mut on_child: impl FnMut(usize)) {
    while let Some(child) = orphans.pop_if(|orphan| orphan.opening > opening) {
        on_child(child.row);
    }
}

/// Links the spans of one block. `on_parent` gets a row and its parent, and `on_outermost` each
/// span that began before all of its family that came earlier in the block.
fn link(
    spans: &[Span],
    first_id: u64,
    mut on_parent: impl FnMut(usize, SpanId),
    mut on_outermost: impl FnMut(Encloser),
) -> Orphans {
    let mut all_orphans = Orphans::default();
    let mut rows = 0..;
    let family_of = |span: &Span| Family::new(span.tid, span.kind);
    for neighbours in spans.chunk_by(|one, next| family_of(one) == family_of(next)) {
        let family = family_of(&neighbours[0]);
        let orphans = all_orphans.entry(family).or_default();
        for (span, row) in neighbours
            .iter()
            .zip(&mut rows)
            .filter(|(span, _)| !span.detached)
        {
            let id = SpanId::new(first_id + row as u64);
            let opening = Opening {
                start_ns: span.start_ns,
                depth: span.depth,
            };
            adopt(orphans, opening, |child| on_parent(child, id));
            if orphans.is_empty() {
                on_outermost(Encloser {
                    id,
                    family,
                    opening,
                });
            }
            orphans.push(Orphan { row, opening });
        }
    }
    all_orphans
}

/// Returns the parent of each span of a block, given the block's list of enclosers.
pub fn of_block(spans: &[Span], first_id: u64, enclosers: &[Encloser]) -> Vec<Option<SpanId>> {
    let mut parents = vec![None; spans.len()];
    let mut orphans = link(
        spans,
        first_id,
        |child, parent| parents[child] = Some(parent),
        |_| {},
    );
    for encloser in enclosers {
        let orphans = orphans.entry(encloser.family).or_default();
        adopt(orphans, encloser.opening, |child| {
            parents[child] = Some(encloser.id)
        });
    }
    parents
}

/// The orphans of one family in a block that has been written.
struct WrittenOrphans {
    block: usize,
    first: Opening,
    /// None of them began later than this.
    last: Opening,
}

/// Gathers the enclosers of each block of one process, as the blocks are written.
#[derive(Default)]
pub struct Enclosers {
    orphans: FxHashMap<Family, Vec<WrittenOrphans>>,
    pub by_block: Vec<Vec<Encloser>>,
}

impl Enclosers {
    pub fn add_block(&mut self, spans: &[Span], first_id: u64) {
        for (family, orphans) in link(spans, first_id, |_, _| {}, |span| self.offer(span)) {
            if let Some((first, last)) = orphans.first().zip(orphans.last()) {
                self.orphans
                    .entry(family)
                    .or_default()
                    .push(WrittenOrphans {
                        block: self.by_block.len(),
                        first: first.opening,
                        last: last.opening,
                    });
            }
        }
        self.by_block.push(Vec::new());
    }

    fn offer(&mut self, span: Encloser) {
        let written = self.orphans.entry(span.family).or_default();
        while let Some(orphans) = written
            .last_mut()
            .filter(|orphans| orphans.last > span.opening)
        {
            self.by_block[orphans.block].push(span);
            if orphans.first <= span.opening {
                orphans.last = span.opening;
                return;
            }
            written.pop();
        }
    }
}
