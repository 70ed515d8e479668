//! Gathers a source's batches, which may have any size, into blocks.
//!
//! A source reuses the slots of its table of sites, so a block's rows are pointed at a table that
//! only grows. Neighbouring blocks share that table until it is large, and then a new one begins.

use std::mem;
use std::num::NonZeroU32;

use lanescope_model::{Batch, SiteCache, SiteRef, Sites};

use super::parts::{self, PairVisitor};
use crate::codec::StoredRow;

/// A block ends with the batch that brings it to this many rows. Smaller blocks would make a seek
/// quicker, and the file and its index larger.
const BLOCK_ROWS: usize = 24_000;
const BLOCK_ARGUMENT_BYTES: usize = 4 << 20;
/// A look-up decodes a whole table of sites, so one is closed at this size.
const SITE_TABLE_BYTES: usize = 2 << 20;

/// The rows of one block, ready to be compressed.
pub struct FullBlock {
    pub rows: Batch,
    /// The table of sites of this block and of those before it, if this is the last to use it.
    pub closed_sites: Option<Sites>,
}

#[derive(Default)]
pub struct Gatherer {
    rows: Batch,
    row_count: usize,
    argument_bytes: usize,
    sites: SiteTable,
}

#[derive(Default)]
struct SiteTable {
    sites: Sites,
    bytes: usize,
    /// Where each of the source's sites is in `sites`.
    places: SiteCache<SiteRef>,
}

impl Gatherer {
    /// Takes the batch's rows. Returns the block that was full before they came, if one was, so
    /// that the last block is never empty.
    pub fn add(&mut self, batch: &mut Batch) -> Option<FullBlock> {
        let is_full = self.row_count >= BLOCK_ROWS || self.argument_bytes >= BLOCK_ARGUMENT_BYTES;
        let full = is_full.then(|| self.take_block(self.sites.bytes >= SITE_TABLE_BYTES));
        self.take_arguments(batch);
        let source_sites = batch.sites.clone();
        let mut mover = Mover {
            source_sites: &source_sites,
            table: &mut self.sites,
            moved: 0,
        };
        parts::visit_pair(batch, &mut self.rows, &mut mover);
        self.row_count += mover.moved;
        full
    }

    /// Puts the arguments in the order of their spans, so that a span need not say which are its
    /// own.
    fn take_arguments(&mut self, batch: &mut Batch) {
        if batch.arguments.is_empty() {
            return;
        }
        for number in batch
            .spans
            .iter_mut()
            .filter_map(|span| span.arguments.as_mut())
        {
            let bytes = batch
                .arguments
                .get(number.get() as usize - 1)
                .cloned()
                .unwrap_or_default();
            self.argument_bytes += bytes.len();
            *number = NonZeroU32::MIN.saturating_add(self.rows.arguments.len() as u32);
            self.rows.arguments.push(bytes);
        }
        batch.arguments.clear();
    }

    fn take_block(&mut self, closes_sites: bool) -> FullBlock {
        self.row_count = 0;
        self.argument_bytes = 0;
        let rows = mem::take(&mut self.rows);
        self.rows.spans.reserve(rows.spans.len());
        self.rows.device_ops.reserve(rows.device_ops.len());
        FullBlock {
            rows,
            closed_sites: closes_sites.then(|| mem::take(&mut self.sites).sites),
        }
    }

    pub fn finish(self) -> FullBlock {
        FullBlock {
            rows: self.rows,
            closed_sites: Some(self.sites.sites),
        }
    }
}

struct Mover<'a> {
    source_sites: &'a Sites,
    table: &'a mut SiteTable,
    moved: usize,
}

impl PairVisitor for Mover<'_> {
    fn visit<R: StoredRow>(&mut self, from: &mut Vec<R>, to: &mut Vec<R>) {
        let SiteTable {
            sites,
            bytes,
            places,
        } = self.table;
        let mut add = |site: SiteRef| {
            if site == SiteRef::UNKNOWN {
                return site;
            }
            *bytes += self.source_sites[site].size_bytes();
            sites.add(self.source_sites[site].clone())
        };
        R::map_sites(from, &mut |site| {
            places.get(self.source_sites, site, |_| add(site))
        });
        self.moved += from.len();
        // Most batches of a run fill a block alone, and need not be copied.
        if to.is_empty() {
            mem::swap(from, to);
        } else {
            to.append(from);
        }
    }
}
