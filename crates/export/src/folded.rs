//! Folded stacks, for flame graphs: each line is a stack, a space and its nanoseconds. The stacks
//! are those of the samples. In a trace that has none, they are the spans', with their self time.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_analysis::call_tree::{self, CallTree, Edges, Sink, SpanSink, Times};
use lanescope_model::table::Table;
use lanescope_model::{Sample, SiteCache, Sites, Span, TableSet, text};
use lanescope_spill::Interner;
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use crate::{LeftOut, Pass, Rows, destination, fates};

/// Past this many bytes of stacks, their lines are written. Readers add up the lines of one stack.
const MAX_BYTES: usize = 64 << 20;

/// Writes one file of stacks.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    destination::file(path, |out| write(trace, window, out))
}

fn write(trace: &Trace, window: &RangeInclusive<i64>, out: &mut dyn Write) -> Result<LeftOut> {
    let samples = Table::named("samples").expect("a table of samples");
    let has_samples = trace.row_count(samples)? > 0;
    let mut tables = fates::without_place(&fates::FOLDED);
    if has_samples {
        tables.extend(["samples", "spans"]);
    }
    let mut lines = Lines {
        out,
        nanos: FxHashMap::default(),
        bytes: 0,
    };
    let mut left_out = LeftOut::default();
    Pass::over_trace(trace, window)
        .needing(TableSet::of(&tables))
        .each_batch(|batch| {
            left_out.add_tables(&fates::FOLDED, batch);
            if has_samples {
                let spans = Rows::some("spans", "the stacks are those of the samples");
                left_out.add(spans, batch.spans.len() as u64);
            }
            Ok(batch
                .samples
                .iter()
                .try_for_each(|sample| lines.add_sample(sample))?)
        })?;
    if !has_samples {
        let mut stacks = SpanStacks {
            lines: &mut lines,
            names: Interner::default(),
            numbers: SiteCache::default(),
        };
        for process in trace.processes() {
            let detached = call_tree::sum_spans::<anyhow::Error>(
                trace,
                process,
                window,
                Edges::Whole,
                &mut stacks,
            )?;
            left_out.add(
                Rows::some("spans", "detached ranges, which are on no stack"),
                detached,
            );
        }
        stacks.names.check()?;
    }
    lines.flush()?;
    Ok(left_out)
}

/// Sums the time of each stack before its line is written.
struct Lines<'a> {
    out: &'a mut dyn Write,
    nanos: FxHashMap<String, i64>,
    bytes: usize,
}

impl Lines<'_> {
    fn add_sample(&mut self, sample: &Sample) -> io::Result<()> {
        let stack = match sample.on_cpu {
            true => sample.stack.to_string(),
            false => format!("{};{}", sample.stack, Sample::WAITING),
        };
        self.add(stack, sample.weight_ns)
    }

    fn add(&mut self, stack: String, nanos: i64) -> io::Result<()> {
        let sum = self.nanos.entry(stack).or_insert_with_key(|stack| {
            self.bytes += size_of::<(String, i64)>() + stack.len();
            0
        });
        *sum = sum.saturating_add(nanos);
        if self.bytes > MAX_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut lines: Vec<_> = self.nanos.drain().filter(|(_, nanos)| *nanos > 0).collect();
        lines.sort_unstable();
        self.bytes = 0;
        lines
            .iter()
            .try_for_each(|(stack, nanos)| writeln!(self.out, "{} {nanos}", text::printable(stack)))
    }
}

/// Turns call trees into lines, which spares each span the spelling of its own stack.
struct SpanStacks<'a, 'b> {
    lines: &'a mut Lines<'b>,
    names: Interner<Box<str>, Box<str>>,
    numbers: SiteCache<u32>,
}

impl SpanSink for SpanStacks<'_, '_> {
    #[inline]
    fn label(&mut self, sites: &Sites, span: &Span) -> io::Result<u32> {
        crate::check_cancelled()?;
        Ok(self.numbers.get(sites, span.site, |site| {
            self.names
                .number(site.name.clone(), 2 * site.name.len(), Clone::clone)
        }))
    }
}

impl Sink for SpanStacks<'_, '_> {
    fn take(&mut self, tree: &CallTree<u32>, times: &[Times]) -> io::Result<()> {
        for (node, times) in (0..).zip(times).filter(|(_, times)| times.self_ns > 0) {
            let names: Vec<_> = tree
                .path(node)
                .into_iter()
                .map(|name| self.names.get(name))
                .collect();
            self.lines.add(
                Sample::join(names.iter().map(|name| &***name)),
                times.self_ns,
            )?;
        }
        Ok(())
    }
}
