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
    #[inline]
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

impl Opening {
    #[inline]
    fn of(span: &Span) -> Self {
        Self {
            start_ns: span.start_ns,
            depth: span.depth,
        }
    }
}

/// Cuts a block's spans into stretches of one family. Each comes with its rows and its spans that
/// nest, which are those that are not detached.
fn stretches(
    spans: &[Span],
) -> impl Iterator<Item = (Family, impl Iterator<Item = (usize, &Span)>)> {
    let family_of = |span: &Span| Family::new(span.tid, span.kind);
    let mut next_row = 0;
    spans
        .chunk_by(move |one, next| family_of(one) == family_of(next))
        .map(move |stretch| {
            let rows = next_row..next_row + stretch.len();
            next_row = rows.end;
            (
                family_of(&stretch[0]),
                rows.zip(stretch).filter(|(_, span)| !span.detached),
            )
        })
}

/// A span whose parent has not come yet.
struct Orphan {
    row: usize,
    opening: Opening,
}

/// Returns the parent of each span of a block, given the block's list of enclosers.
pub fn of_block(spans: &[Span], first_id: u64, enclosers: &[Encloser]) -> Vec<Option<SpanId>> {
    let mut parents = vec![None; spans.len()];
    let mut adopt = |orphans: &mut Vec<Orphan>, opening: Opening, parent: SpanId| {
        while let Some(child) = orphans.pop_if(|orphan| orphan.opening > opening) {
            parents[child.row] = Some(parent);
        }
    };
    // The orphans of each family are in the order in which they began.
    let mut all_orphans = FxHashMap::<Family, Vec<Orphan>>::default();
    for (family, stretch) in stretches(spans) {
        let orphans = all_orphans.entry(family).or_default();
        for (row, span) in stretch {
            let opening = Opening::of(span);
            adopt(orphans, opening, SpanId::new(first_id + row as u64));
            orphans.push(Orphan { row, opening });
        }
    }
    for encloser in enclosers {
        adopt(
            all_orphans.entry(encloser.family).or_default(),
            encloser.opening,
            encloser.id,
        );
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
    /// Only a span that began before all others of its family so far in the block can enclose one of
    /// an earlier block. The last such span is also the block's first orphan, and the last span of
    /// all is its last orphan.
    pub fn add_block(&mut self, spans: &[Span], first_id: u64) {
        const NEVER: Opening = Opening {
            start_ns: i64::MAX,
            depth: u32::MAX,
        };
        let block = self.by_block.len();
        let mut all_orphans = FxHashMap::default();
        for (family, stretch) in stretches(spans) {
            let orphans = all_orphans.entry(family).or_insert(WrittenOrphans {
                block,
                first: NEVER,
                last: NEVER,
            });
            for (row, span) in stretch {
                let opening = Opening::of(span);
                orphans.last = opening;
                if opening < orphans.first {
                    orphans.first = opening;
                    self.offer(Encloser {
                        id: SpanId::new(first_id + row as u64),
                        family,
                        opening,
                    });
                }
            }
        }
        for (family, orphans) in all_orphans
            .into_iter()
            .filter(|(_, orphans)| orphans.first < NEVER)
        {
            self.orphans.entry(family).or_default().push(orphans);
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
