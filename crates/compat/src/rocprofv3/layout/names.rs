//! The numbers that one process's functions, kernels, ranges, devices and streams have in AMD's
//! files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use lanescope_model::{Batch, DeviceOp, OpKind, Site, SiteCache, Span, SpanKind};
use lanescope_spill::Interner;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::counts::Counts;
use super::selection::{KernelNames, Selection};

/// A stream with a larger number is known by its address, and gets a small one above those.
const MAX_STREAM: u64 = 1 << 16;

/// Gives each distinct item a number, counting from 1 as AMD's ids do.
pub struct Numbering<T>(Interner<Arc<T>, Arc<T>>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(Interner::default())
    }
}

impl<T: Default + Eq + Hash + Serialize + DeserializeOwned> Numbering<T> {
    fn add(&mut self, item: T, bytes: usize) {
        self.0.number(Arc::new(item), bytes, Arc::clone);
    }

    /// Gives the item's number, or 0 if it was never added.
    pub fn number(&self, item: &T) -> usize {
        self.0.find(item).map_or(0, |number| number as usize + 1)
    }

    pub fn get(&self, number: usize) -> Option<Cow<'_, Arc<T>>> {
        Some(self.0.get(number.checked_sub(1)? as u32))
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Arc<T>)> {
        (1..).zip(self.0.iter().map(Cow::into_owned))
    }

    pub fn len(&self) -> usize {
        self.0.count()
    }
}

#[derive(Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    pub symbol: String,
    pub demangled: String,
    pub truncated: String,
    pub registers: u32,
}

impl Kernel {
    pub fn of(site: &Site, op: &DeviceOp) -> Self {
        Self {
            symbol: site.symbol.as_deref().unwrap_or(&site.name).into(),
            demangled: site.name.to_string(),
            truncated: lanescope_symbols::truncate(&site.name),
            registers: op.registers().unwrap_or(0),
        }
    }

    pub fn name(&self, style: KernelNames) -> &str {
        match style {
            KernelNames::Demangled => &self.demangled,
            KernelNames::Mangled => &self.symbol,
            KernelNames::Truncated => &self.truncated,
        }
    }
}

#[derive(Default)]
pub struct Names {
    pub functions: Numbering<String>,
    pub kernels: Numbering<Kernel>,
    /// The names of pushed ranges. They are gathered only if kernels are named after them.
    pub ranges: Numbering<String>,
    large_streams: Numbering<u64>,
    /// Each device's label, with its product name.
    pub devices: BTreeMap<Arc<str>, String>,
    pub threads: BTreeMap<u32, String>,
    /// The largest correlation in the process.
    last_correlation: u64,
    spans_without_correlation: u64,
    ops_without_correlation: u64,
    pub counts: Counts,
    seen: SiteCache<()>,
}

/// Every record of AMD's has a correlation, so a row that has none gets a spare one. Each table
/// counts in a range of its own, above the real ones, so that a row gets the same number whichever
/// other tables are read with it. A field holds the last number that was taken.
pub struct SpareCorrelations {
    pub spans: u64,
    pub ops: u64,
    pub allocations: u64,
}

pub fn is_pushed_range(span: &Span) -> bool {
    span.kind == SpanKind::Marker && !span.detached && span.duration_ns() > 0
}

impl Names {
    pub fn add(&mut self, batch: &Batch, selection: &Selection) -> io::Result<()> {
        let sites = &batch.sites;
        let is_record = |span: &&Span| matches!(span.kind, SpanKind::Api | SpanKind::Marker);
        let spans = batch.spans.iter().filter(is_record).map(Span::correlation);
        let ops = batch.device_ops.iter().map(|op| op.correlation);
        self.spans_without_correlation += spans.filter(Option::is_none).count() as u64;
        self.ops_without_correlation += ops.filter(Option::is_none).count() as u64;
        for span in &batch.spans {
            let numbering = match span.kind {
                SpanKind::Api => &mut self.functions,
                _ if selection.renames_kernels && is_pushed_range(span) => &mut self.ranges,
                _ => continue,
            };
            if span.kind == SpanKind::Api {
                self.seen.get(sites, span.site, |site| {
                    numbering.add(site.name.to_string(), site.name.len())
                });
            } else {
                numbering.add(
                    sites[span.site].name.to_string(),
                    sites[span.site].name.len(),
                );
            }
            self.last_correlation = self.last_correlation.max(span.correlation().unwrap_or(0));
        }
        for op in &batch.device_ops {
            if op.kind == OpKind::Kernel {
                self.seen.get(sites, op.site, |site| {
                    self.kernels.add(Kernel::of(site, op), 3 * site.name.len())
                });
            }
            if op.stream > MAX_STREAM {
                self.large_streams.add(op.stream, 0);
            }
            self.last_correlation = self.last_correlation.max(op.correlation.unwrap_or(0));
        }
        let correlations = batch
            .allocations
            .iter()
            .filter_map(|allocation| allocation.correlation);
        self.last_correlation = correlations.fold(self.last_correlation, u64::max);
        let used = batch.device_ops.iter().map(|op| &op.device).chain(
            batch
                .allocations
                .iter()
                .flat_map(|allocation| &allocation.device),
        );
        for device in used {
            if !self.devices.contains_key(device) {
                self.devices.insert(device.clone(), String::new());
            }
        }
        self.devices.extend(
            batch
                .devices
                .iter()
                .map(|device| (device.device.clone(), device.name.clone())),
        );
        self.threads.extend(
            batch
                .threads
                .iter()
                .map(|thread| (thread.tid, thread.name.clone())),
        );
        self.counts.add(batch)
    }

    pub fn spare_correlations(&self) -> SpareCorrelations {
        let spans = self.last_correlation;
        let ops = spans.wrapping_add(self.spans_without_correlation);
        SpareCorrelations {
            spans,
            ops,
            allocations: ops.wrapping_add(self.ops_without_correlation),
        }
    }

    /// Fails if a name could not be kept. Call it after each pass.
    pub fn check(&self) -> Result<()> {
        let Self {
            functions,
            kernels,
            ranges,
            large_streams,
            ..
        } = self;
        Ok(functions
            .0
            .check()
            .and(kernels.0.check())
            .and(ranges.0.check())
            .and(large_streams.0.check())?)
    }

    pub fn stream(&self, stream: u64) -> u64 {
        if stream > MAX_STREAM {
            MAX_STREAM + self.large_streams.number(&stream) as u64
        } else {
            stream
        }
    }
}
