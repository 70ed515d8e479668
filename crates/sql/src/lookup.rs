//! Look-ups with values that change from call to call, as on the inner side of a join.
//!
//! An index starts out over the store's own blocks, which it decodes on first need and keeps in a
//! bounded cache. That is all it takes while look-ups come in about the order of time, and ask for
//! columns that follow time. Otherwise they search many rows, or decode the same blocks again. The
//! index counts that waste, and once it nears the price of a sort, is replaced by an index over a
//! sorted copy of its rows. So a few look-ups never pay for a sort, and many never go quadratic.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use lanescope_model::values::{Data, Values};
use lanescope_spill::ScratchFile;

use crate::chunk::{Chunk, Packer};
use crate::condition::{Condition, EVERYTHING, Test, ordinals};
use crate::estimate::is_nearly_unique;
use crate::scan::{Part, Scan};
use crate::session::Session;
use crate::sort::{Pieces, SortKey};
use crate::zones::{Extent, Zones};
use crate::{Error, Result};

/// So many neighbouring rows share a box, and are then tested one by one.
const ROWS_PER_BOX: usize = 8;
/// A look-up in a sorted copy unpacks a whole page, so pages are small, unless there would be so
/// many that their boxes filled the memory.
const MIN_PAGE_ROWS: usize = 64;
const MAX_PAGES: usize = 1 << 18;

// Rough costs in nanoseconds. Only their ratios matter, and only for speed.
const LOOK_NS: i64 = 4;
const DECODE_ROW_NS: i64 = 25;
const GROUP_ROW_NS: i64 = 60;
pub const SORT_ROW_NS: i64 = 250;
/// A look-up in a sorted copy costs this much too, so it is no waste.
const FAIR_LOOKUP_NS: i64 = 1500;
const FAIR_MATCH_NS: i64 = 20;

/// A column by which rows are looked up.
#[derive(Clone, Copy)]
pub struct Dimension {
    pub column: usize,
    /// Look-ups ask for one value, and not for a range.
    pub is_equality: bool,
    /// Look-ups may ask for null, as `IS` does.
    pub matches_null: bool,
    /// A sorted copy has the greatest values first.
    pub is_descending: bool,
}

/// Neighbouring rows of a chunk.
pub struct Stretch {
    pub chunk: Rc<Chunk>,
    pub rows: Range<usize>,
}

pub struct Index {
    scan: Scan,
    /// A copy is sorted by the dimensions in this order.
    dimensions: Vec<Dimension>,
    source: Source,
    /// Has a box for each of the source's blocks or pages.
    zones: Zones,
    cache: RefCell<Cache>,
    waste_ns: Cell<i64>,
}

enum Source {
    Blocks {
        parts: Vec<Part>,
        rows: i64,
    },
    SortedCopy {
        file: ScratchFile,
        /// Where each page starts, and then where the last one ends.
        offsets: Vec<u64>,
    },
}

/// A decoded block or page.
struct Searchable {
    chunk: Rc<Chunk>,
    /// The ordinals of the rows, for each dimension.
    ordinals: Vec<Vec<i64>>,
    zones: Zones,
}

/// When it is full, what came first goes first.
struct Cache {
    entries: Vec<Entry>,
    held: VecDeque<usize>,
    free_bytes: isize,
    /// How many rows have been read from blocks, and how many of those met the scan's conditions.
    rows_read: i64,
    rows_kept: i64,
}

#[derive(Clone)]
enum Entry {
    Unread,
    Held(Rc<Searchable>),
    Evicted,
}

impl Index {
    pub fn over_blocks(session: &Session, scan: &Scan, dimensions: Vec<Dimension>) -> Result<Self> {
        let never_null = dimensions
            .iter()
            .filter(|dimension| !dimension.matches_null);
        let scan = scan.and(never_null.map(|dimension| Condition {
            column: dimension.column,
            test: Test::NotNull,
        }));
        let parts = scan.parts()?;
        let mut extents = Vec::new();
        for part in &parts {
            extents.extend(
                dimensions
                    .iter()
                    .map(|dimension| match dimension.matches_null {
                        true => Extent::from(&EVERYTHING),
                        false => Extent::from(&scan.bounds_in(part, dimension.column)),
                    }),
            );
        }
        let rows = parts.iter().map(|part| part.rows as i64).sum();
        let source = Source::Blocks { parts, rows };
        Ok(Self::new(session, scan, dimensions, source, extents))
    }

    fn new(
        session: &Session,
        scan: Scan,
        dimensions: Vec<Dimension>,
        source: Source,
        extents: Vec<Extent>,
    ) -> Self {
        let count = match &source {
            Source::Blocks { parts, .. } => parts.len(),
            Source::SortedCopy { offsets, .. } => offsets.len() - 1,
        };
        let cache = Cache {
            entries: vec![Entry::Unread; count],
            held: VecDeque::new(),
            free_bytes: session.memory_bytes as isize,
            rows_read: 0,
            rows_kept: 0,
        };
        Self {
            zones: Zones::new(count, dimensions.len(), extents),
            scan,
            dimensions,
            source,
            cache: cache.into(),
            waste_ns: 0.into(),
        }
    }

    /// Whether matches come in the order of the dimensions, and not in the table's.
    pub fn is_sorted(&self) -> bool {
        matches!(self.source, Source::SortedCopy { .. })
    }

    pub fn add_waste(&self, ns: i64) {
        self.waste_ns.update(|waste_ns| waste_ns + ns);
    }

    pub fn is_worth_sorting(&self) -> bool {
        let Source::Blocks { rows, .. } = self.source else {
            return false;
        };
        if self.waste_ns.get() <= 0 || self.dimensions.is_empty() {
            return false;
        }
        let cache = self.cache.borrow();
        let share_kept = cache.rows_kept as f64 / cache.rows_read.max(1) as f64;
        let mut columns = self.dimensions.iter().map(|dimension| dimension.column);
        let row_ns = match columns.any(|column| is_nearly_unique(self.scan.table, column)) {
            true => SORT_ROW_NS,
            false => GROUP_ROW_NS,
        };
        let price_ns = rows as f64 * (DECODE_ROW_NS as f64 + share_kept * row_ns as f64);
        self.waste_ns.get() as f64 > price_ns / 2.0
    }

    pub fn sorted_copy(&self, session: &Session) -> Result<Self> {
        let rows: usize = self.scan.parts()?.iter().map(|part| part.rows).sum();
        let page_rows = MIN_PAGE_ROWS.max(rows / MAX_PAGES);
        let slots = self.slots();
        let dimensions = self.dimensions.clone();
        let pieces = self.scan.and([]).map(move |chunk| {
            let as_ordinals = |slot: &usize| Values {
                nulls: vec![false; chunk.len()],
                data: Data::Integer(ordinals(&chunk.columns[*slot])),
            };
            let columns: Vec<_> = slots.iter().map(as_ordinals).collect();
            let keys = columns
                .iter()
                .zip(&dimensions)
                .map(|(values, dimension)| SortKey {
                    values,
                    is_descending: dimension.is_descending,
                });
            Pieces::new(&chunk, &keys.collect::<Vec<_>>(), page_rows)
        })?;
        let mut sorted = session.sort(pieces.map(|pieces| Ok(pieces?)))?;

        let mut file = ScratchFile::in_memory_up_to(session.memory_bytes);
        let mut offsets = vec![0];
        let mut extents = Vec::new();
        let mut packed = Vec::new();
        loop {
            session.check()?;
            let mut page = Chunk::new(&self.scan.kinds());
            sorted.fill(&mut page, page_rows)?;
            if page.len() == 0 {
                break;
            }
            let extent = |slot: usize| Extent::around(&ordinals(&page.columns[slot]));
            extents.extend(self.slots().into_iter().map(extent));
            packed.clear();
            Packer::new(&page).pack(&(0..page.len() as u32).collect::<Vec<_>>(), &mut packed);
            file.append(&packed)?;
            offsets.push(file.size_bytes());
        }
        let source = Source::SortedCopy { file, offsets };
        let dimensions = self.dimensions.clone();
        Ok(Self::new(
            session,
            self.scan.and([]),
            dimensions,
            source,
            extents,
        ))
    }

    /// The rows whose ordinals lie within `wanted`, which has an extent for each dimension.
    pub fn find(self: Rc<Self>, session: Rc<Session>, wanted: Vec<Extent>) -> Matches {
        self.add_waste(-FAIR_LOOKUP_NS);
        Matches {
            index: self,
            session,
            wanted,
            next_part: 0,
            current: None,
            next_row: 0,
        }
    }

    fn slots(&self) -> Vec<usize> {
        let columns = self.dimensions.iter().map(|dimension| dimension.column);
        columns.map(|column| self.scan.slot_of(column)).collect()
    }

    fn load(&self, session: &Session, number: usize) -> Result<Rc<Searchable>> {
        let cache = &mut *self.cache.borrow_mut();
        if let Entry::Held(searchable) = &cache.entries[number] {
            return Ok(searchable.clone());
        }
        session.check()?;
        let chunk = match &self.source {
            Source::Blocks { parts, .. } => {
                let chunk = self.scan.read(&parts[number])?;
                let rows = parts[number].rows as i64;
                if matches!(cache.entries[number], Entry::Evicted) {
                    self.add_waste(rows * DECODE_ROW_NS);
                }
                cache.rows_read += rows;
                cache.rows_kept += chunk.len() as i64;
                chunk
            }
            Source::SortedCopy { file, offsets } => {
                let packed = file.read(offsets[number], offsets[number + 1] - offsets[number])?;
                let mut chunk = Chunk::new(&self.scan.kinds());
                chunk.unpack(&packed)?;
                chunk
            }
        };
        let searchable = Rc::new(Searchable::new(chunk, &self.slots()));
        cache.insert(number, searchable.clone());
        Ok(searchable)
    }
}

impl Cache {
    fn insert(&mut self, number: usize, searchable: Rc<Searchable>) {
        self.free_bytes -= searchable.size_bytes() as isize;
        while self.free_bytes < 0
            && let Some(oldest) = self.held.pop_front()
        {
            if let Entry::Held(old) = std::mem::replace(&mut self.entries[oldest], Entry::Evicted) {
                self.free_bytes += old.size_bytes() as isize;
            }
        }
        self.entries[number] = Entry::Held(searchable);
        self.held.push_back(number);
    }
}

impl Searchable {
    fn new(chunk: Chunk, slots: &[usize]) -> Self {
        let ordinals: Vec<_> = (slots.iter().map(|slot| ordinals(&chunk.columns[*slot]))).collect();
        let boxes = chunk.len().div_ceil(ROWS_PER_BOX);
        let mut extents = Vec::with_capacity(boxes * slots.len());
        for start in (0..chunk.len()).step_by(ROWS_PER_BOX) {
            let rows = start..chunk.len().min(start + ROWS_PER_BOX);
            extents.extend(
                ordinals
                    .iter()
                    .map(|all| Extent::around(&all[rows.clone()])),
            );
        }
        Self {
            zones: Zones::new(boxes, slots.len(), extents),
            chunk: chunk.into(),
            ordinals,
        }
    }

    fn size_bytes(&self) -> usize {
        const BYTES_PER_LIST: usize = 160;
        let lists = self.chunk.columns.len() + self.ordinals.len() + 2;
        let ordinal_bytes = size_of::<i64>() * self.ordinals.len() * self.chunk.len();
        self.chunk.size_bytes() + ordinal_bytes + self.zones.size_bytes() + lists * BYTES_PER_LIST
    }

    /// The first stretch of matching rows from `row` on.
    fn next(&self, mut row: usize, wanted: &[Extent], looks: &mut i64) -> Option<Range<usize>> {
        /// Whoever wants only the first row, as `EXISTS` does, should not wait for the last.
        const MAX_STRETCH_ROWS: usize = 64;
        let matches = |row: usize| {
            let pairs = self.ordinals.iter().zip(wanted);
            pairs.fold(true, |matches, (all, wanted)| {
                matches & wanted.contains(all[row])
            })
        };
        let rows = self.chunk.len();
        while row < rows {
            if row.is_multiple_of(ROWS_PER_BOX) {
                row = ROWS_PER_BOX * self.zones.next(row / ROWS_PER_BOX, wanted, looks)?;
            }
            *looks += 1;
            if matches(row) {
                let last = rows.min(row + MAX_STRETCH_ROWS);
                return Some(row..(row + 1..last).find(|row| !matches(*row)).unwrap_or(last));
            }
            row += 1;
        }
        None
    }
}

pub struct Matches {
    index: Rc<Index>,
    session: Rc<Session>,
    wanted: Vec<Extent>,
    next_part: usize,
    current: Option<Rc<Searchable>>,
    next_row: usize,
}

impl Matches {
    fn advance(&mut self, looks: &mut i64) -> Result<Option<Stretch>> {
        loop {
            if let Some(current) = &self.current
                && let Some(rows) = current.next(self.next_row, &self.wanted, looks)
            {
                self.next_row = rows.end;
                self.index.add_waste(-FAIR_MATCH_NS * rows.len() as i64);
                let chunk = current.chunk.clone();
                return Ok(Some(Stretch { chunk, rows }));
            }
            let Some(part) = self.index.zones.next(self.next_part, &self.wanted, looks) else {
                return Ok(None);
            };
            self.current = Some(self.index.load(&self.session, part)?);
            self.next_part = part + 1;
            self.next_row = 0;
        }
    }
}

impl Iterator for Matches {
    type Item = Result<Stretch, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut looks = 0;
        let stretch = self.advance(&mut looks);
        self.index.add_waste(looks * LOOK_NS);
        stretch.transpose()
    }
}
