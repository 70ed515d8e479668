//! Folded stacks, for flame graphs: each line is a stack, a space and its nanoseconds. They are those of the
//! samples, or in a trace that has none, the self time of the spans.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_analysis::nesting::{Item, Listener, Playback};
use lanescope_model::{Pauses, Process, Sample, text};
use lanescope_otf2::meaning::Work;
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use crate::left_out::Rows;
use crate::regions::Regions;
use crate::{LeftOut, destination, fates};

/// Writes one file of stacks.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    destination::file(path, |out| write(trace, window, out))
}

/// Past this many bytes of stacks their lines are written. Readers add up the lines of one stack.
const MAX_BYTES: usize = 64 << 20;
/// Past this many paths of spans, their lines are made, and the tree of paths starts afresh.
const MAX_NODES: usize = 1 << 20;

struct Lines<'a> {
    out: &'a mut dyn Write,
    nanos: FxHashMap<String, i64>,
    bytes: usize,
}

fn write(trace: &Trace, window: &RangeInclusive<i64>, out: &mut dyn Write) -> Result<LeftOut> {
    let mut lines = Lines {
        out,
        nanos: FxHashMap::default(),
        bytes: 0,
    };
    let mut left_out = LeftOut::default();
    let mut has_samples = false;
    let mut span_count = 0;
    let mut batches = trace.batches();
    while let Some(batch) = batches.advance()? {
        crate::check_cancelled()?;
        has_samples |= !batch.samples.is_empty();
        batch.keep_within(window);
        left_out.add_tables(&fates::FOLDED, batch);
        span_count += batch.spans.len() as u64;
        for sample in &batch.samples {
            let stack = if sample.on_cpu {
                sample.stack.to_string()
            } else {
                format!("{};{}", sample.stack, Sample::WAITING)
            };
            lines.add(stack, sample.weight_ns)?;
        }
    }
    if has_samples {
        left_out.add(
            Rows::some("spans", "the stacks are those of the samples"),
            span_count,
        );
    } else {
        for process in trace.processes() {
            add_spans(trace, process, window, &mut lines, &mut left_out)?;
        }
    }
    lines.flush()?;
    Ok(left_out)
}

impl Lines<'_> {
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

fn add_spans(
    trace: &Trace,
    process: &Process,
    window: &RangeInclusive<i64>,
    lines: &mut Lines,
    left_out: &mut LeftOut,
) -> Result<()> {
    let (mut playback, mut regions, mut pauses) = (
        Playback::<u32, ()>::default(),
        Regions::default(),
        Vec::new(),
    );
    crate::each_batch(
        trace.batches_of(process.id).with_dropped_time_as_pause(),
        window,
        |batch| {
            pauses.extend_from_slice(&batch.pauses);
            let detached = batch.spans.iter().filter(|span| span.detached).count();
            left_out.add(
                Rows::some("spans", "detached ranges, which are on no stack"),
                detached as u64,
            );
            for span in batch.spans.iter().filter(|span| !span.detached) {
                let region = regions.of_site(&batch.sites, span.site, Work::Span(span.kind));
                playback.push(&span.tid, Item::of_span(span, region))?;
            }
            Ok(())
        },
    )?;
    let pauses = Pauses::new(pauses);
    let mut tree = Tree {
        lines,
        regions: &regions,
        pauses: &pauses,
        nodes: Vec::new(),
        children: FxHashMap::default(),
        open: None,
        now_ns: 0,
    };
    playback.play(|player| player.play(&mut tree))?;
    tree.flush()?;
    regions.check()
}

struct Node {
    parent: Option<usize>,
    region: u32,
    self_ns: i64,
}

/// Sums by call path, which spares each span the spelling of its own.
struct Tree<'a, 'b> {
    lines: &'a mut Lines<'b>,
    regions: &'a Regions,
    pauses: &'a Pauses,
    nodes: Vec<Node>,
    children: FxHashMap<(Option<usize>, u32), usize>,
    open: Option<usize>,
    now_ns: i64,
}

impl Tree<'_, '_> {
    fn advance_to(&mut self, time_ns: i64) {
        let from_ns = std::mem::replace(&mut self.now_ns, time_ns);
        if let Some(open) = self.open {
            let self_ns = &mut self.nodes[open].self_ns;
            *self_ns = self_ns.saturating_add(self.pauses.recorded_ns(from_ns, time_ns));
        }
    }

    fn descend(&mut self, region: u32) {
        let parent = self.open;
        self.open = Some(*self.children.entry((parent, region)).or_insert_with(|| {
            self.nodes.push(Node {
                parent,
                region,
                self_ns: 0,
            });
            self.nodes.len() - 1
        }));
    }

    /// From the root.
    fn path(&self, node: Option<usize>) -> Vec<u32> {
        let nodes = std::iter::successors(node, |node| self.nodes[*node].parent);
        let mut path: Vec<_> = nodes.map(|node| self.nodes[node].region).collect();
        path.reverse();
        path
    }

    /// Keeps only the path that is open.
    fn flush(&mut self) -> io::Result<()> {
        for (index, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| node.self_ns > 0)
        {
            let path: Vec<_> = self
                .path(Some(index))
                .into_iter()
                .map(|region| self.regions.get(region))
                .collect();
            self.lines.add(
                Sample::join(path.iter().map(|region| &*region.site.name)),
                node.self_ns,
            )?;
        }
        let open = self.path(self.open);
        self.nodes.clear();
        self.children.clear();
        self.open = None;
        open.into_iter().for_each(|region| self.descend(region));
        Ok(())
    }
}

impl Listener<()> for Tree<'_, '_> {
    fn enter(&mut self, time_ns: i64, row: &Item<()>, _: bool) -> io::Result<()> {
        self.advance_to(time_ns);
        self.descend(row.label);
        if self.nodes.len().is_multiple_of(MAX_NODES) {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn leave(&mut self, time_ns: i64, _: &Item<()>, _: bool) -> io::Result<()> {
        self.advance_to(time_ns);
        self.open = self.open.and_then(|open| self.nodes[open].parent);
        Ok(())
    }

    fn point(&mut self, _: i64, (): ()) -> io::Result<()> {
        Ok(())
    }
}
