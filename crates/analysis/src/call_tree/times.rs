//! Sums the time of every call path, exactly and in bounded memory.
//!
//! When the tree has grown too large it is handed to a [`Sink`], and a new one begins with only the
//! paths that are open. So a path may be in several trees, and the sink adds them up.

use std::hash::Hash;
use std::io;
use std::ops::RangeInclusive;

use lanescope_model::{Pause, Pauses, Process, Sites, Span, TableSet};
use lanescope_store::{Filter, Trace};
use rustc_hash::FxHashMap;

use super::{CallTree, NodeId, ROOT};
use crate::nesting::{Item, Kind, Listener, Playback, SpansByStart, Stack, Visitor};

/// The number of paths that may end before the tree is handed over.
const MAX_NODES: usize = 1 << 18;

/// The sums of one path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times {
    /// The number of spans. A marker counts once, on the path of its first piece.
    pub count: u64,
    /// The sum of those spans' durations.
    pub duration_ns: i64,
    pub longest_ns: i64,
    /// The time spent on this path or below it. Paused time is left out.
    pub total_ns: i64,
    /// The part of `total_ns` that no child covers.
    pub self_ns: i64,
}

pub trait Sink {
    /// Takes a part of the sums. `times` has an entry for each node, and the root's is empty.
    fn take(&mut self, tree: &CallTree<u32>, times: &[Times]) -> io::Result<()>;
}

/// A sink that also numbers the names of spans.
pub trait SpanSink: Sink {
    fn label(&mut self, sites: &Sites, span: &Span) -> io::Result<u32>;
}

/// What counts of a span that lies only partly within the window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edges {
    /// All of the span counts.
    Whole,
    /// Only the part within the window counts.
    Clipped,
}

/// Sums the spans of one process that touch the window. A call that half overlaps another begins a
/// path of its own at the root. Detached ranges are on no stack, so this only returns their number.
pub fn sum_spans<E>(
    trace: &Trace,
    process: &Process,
    window: &RangeInclusive<i64>,
    edges: Edges,
    sink: &mut impl SpanSink,
) -> Result<u64, E>
where
    E: From<io::Error> + From<lanescope_store::Error>,
{
    let clip = if edges == Edges::Clipped {
        window.clone()
    } else {
        i64::MIN..=i64::MAX
    };
    let mut threads = Threads {
        sums: Sums::new(sink, pauses_of(trace, process)?, clip),
        numbers: FxHashMap::default(),
        threads: Vec::new(),
        latest: 0,
        misfits: Playback::default(),
    };
    let detached = SpansByStart::new(trace, process.id, window).visit::<E>(&mut threads)?;
    let Threads {
        mut sums,
        threads,
        misfits,
        ..
    } = threads;
    for Thread {
        stack, mut calls, ..
    } in threads
    {
        stack.finish(&mut Summing {
            sums: &mut sums,
            calls: &mut calls,
        })?;
    }
    sums.finish_with(misfits)?;
    Ok(detached)
}

/// Sums intervals that are no rows of the store, such as the slices of a flame chart. Each must
/// touch the window, and is clipped to it.
pub fn sum_playback<O: Clone + Eq + Hash>(
    playback: Playback<O, ()>,
    window: &RangeInclusive<i64>,
    sink: &mut impl Sink,
) -> io::Result<()> {
    Sums::new(sink, Pauses::default(), window.clone()).finish_with(playback)
}

/// What a flight recorder has dropped counts as a pause, since it is no span's own time.
fn pauses_of(trace: &Trace, process: &Process) -> lanescope_store::Result<Pauses> {
    let dropped = Pause {
        start_ns: process.start_ns,
        end_ns: process.recorded_from_ns(),
    };
    let mut pauses = Vec::from_iter(process.kept_from_ns.map(|_| dropped));
    let filter = Filter::new(TableSet::of(&["pauses"])).processes(process.id.0..=process.id.0);
    for block in trace.blocks(&filter)? {
        pauses.append(&mut trace.read(&block, &filter)?.pauses);
    }
    Ok(Pauses::new(pauses))
}

struct Sums<'a, S> {
    sink: &'a mut S,
    pauses: Pauses,
    clip: RangeInclusive<i64>,
    tree: CallTree<u32>,
    times: Vec<Times>,
    /// How many trees the sink has had.
    generation: u64,
    /// The size at which the tree is handed over. It leaves room for the paths that are open.
    max_nodes: usize,
}

impl<'a, S: Sink> Sums<'a, S> {
    fn new(sink: &'a mut S, pauses: Pauses, clip: RangeInclusive<i64>) -> Self {
        Self {
            sink,
            pauses,
            clip,
            tree: CallTree::new(0),
            times: vec![Times::default()],
            generation: 0,
            max_nodes: MAX_NODES,
        }
    }

    #[inline]
    fn clipped(&self, time_ns: i64) -> i64 {
        time_ns.max(*self.clip.start()).min(*self.clip.end())
    }

    #[inline]
    fn child(&mut self, parent: NodeId, label: u32) -> NodeId {
        self.tree.find_child(parent, label).unwrap_or_else(|| {
            self.times.push(Times::default());
            self.tree.add_child(parent, label)
        })
    }

    #[cold]
    fn hand_over(&mut self) -> io::Result<()> {
        self.sink.take(&self.tree, &self.times)?;
        self.tree = CallTree::new(0);
        self.times.truncate(1);
        self.generation += 1;
        self.max_nodes = MAX_NODES;
        Ok(())
    }

    fn finish_with<O: Clone + Eq + Hash>(mut self, playback: Playback<O, ()>) -> io::Result<()> {
        playback.play(|player| {
            player.play(&mut Summing {
                sums: &mut self,
                calls: &mut OpenCalls::default(),
            })
        })?;
        self.sink.take(&self.tree, &self.times)
    }
}

/// The calls that are open on one track.
#[derive(Default)]
struct OpenCalls {
    /// The outermost call comes first.
    calls: Vec<OpenCall>,
    /// The generation of the tree that their nodes belong to.
    generation: u64,
}

struct OpenCall {
    label: u32,
    node: NodeId,
    start_ns: i64,
    children_ns: i64,
}

/// Adds one track to the sums.
struct Summing<'a, 'b, S> {
    sums: &'a mut Sums<'b, S>,
    calls: &'a mut OpenCalls,
}

impl<S: Sink> Summing<'_, '_, S> {
    /// Gives the open calls nodes in the present tree, if theirs has been handed over.
    #[inline]
    fn renew_nodes(&mut self) {
        if self.calls.generation != self.sums.generation {
            self.calls.generation = self.sums.generation;
            self.sums.max_nodes += self.calls.calls.len();
            let mut parent = ROOT;
            for call in &mut self.calls.calls {
                call.node = self.sums.child(parent, call.label);
                parent = call.node;
            }
        }
    }
}

impl<S: Sink> Listener<()> for Summing<'_, '_, S> {
    #[inline]
    fn enter(&mut self, time_ns: i64, item: &Item<()>, _: bool) -> io::Result<()> {
        if self.sums.times.len() > self.sums.max_nodes {
            self.sums.hand_over()?;
        }
        self.renew_nodes();
        let parent = self.calls.calls.last().map_or(ROOT, |caller| caller.node);
        self.calls.calls.push(OpenCall {
            label: item.label,
            node: self.sums.child(parent, item.label),
            start_ns: self.sums.clipped(time_ns),
            children_ns: 0,
        });
        Ok(())
    }

    #[inline]
    fn leave(&mut self, time_ns: i64, item: &Item<()>, is_first: bool) -> io::Result<()> {
        self.renew_nodes();
        let Some(call) = self.calls.calls.pop() else {
            return Ok(());
        };
        let total_ns = self
            .sums
            .pauses
            .recorded_ns(call.start_ns, self.sums.clipped(time_ns));
        let duration_ns = self.sums.clipped(item.end_ns()) - self.sums.clipped(item.start_ns);
        if let Some(caller) = self.calls.calls.last_mut() {
            caller.children_ns += total_ns;
        }
        let times = &mut self.sums.times[call.node as usize];
        times.total_ns = times.total_ns.saturating_add(total_ns);
        times.self_ns = times.self_ns.saturating_add(total_ns - call.children_ns);
        if is_first {
            times.count += 1;
            times.duration_ns = times.duration_ns.saturating_add(duration_ns);
            times.longest_ns = times.longest_ns.max(duration_ns);
        }
        Ok(())
    }

    fn point(&mut self, _: i64, (): ()) -> io::Result<()> {
        Ok(())
    }
}

struct Thread {
    tid: u32,
    stack: Stack<()>,
    calls: OpenCalls,
}

/// Plays all threads of a process at once, as their spans come from the store.
struct Threads<'a, S> {
    sums: Sums<'a, S>,
    /// Each thread's place in `threads`, by its tid.
    numbers: FxHashMap<u32, usize>,
    threads: Vec<Thread>,
    /// The thread of the latest span, which mostly has the next too.
    latest: usize,
    /// The spans that found no place on their thread's stack. They are played at the end.
    misfits: Playback<u32, ()>,
}

impl<S: SpanSink> Visitor for Threads<'_, S> {
    #[inline]
    fn label(&mut self, sites: &Sites, span: &Span) -> io::Result<u32> {
        self.sums.sink.label(sites, span)
    }

    #[inline]
    fn visit(&mut self, tid: u32, item: Item<()>) -> io::Result<()> {
        if self
            .threads
            .get(self.latest)
            .is_none_or(|thread| thread.tid != tid)
        {
            self.latest = *self.numbers.entry(tid).or_insert_with(|| {
                self.threads.push(Thread {
                    tid,
                    stack: Stack::default(),
                    calls: OpenCalls::default(),
                });
                self.threads.len() - 1
            });
        }
        let Thread { stack, calls, .. } = &mut self.threads[self.latest];
        let Some(misfit) = stack.play(
            item,
            &mut Summing {
                sums: &mut self.sums,
                calls,
            },
        )?
        else {
            return Ok(());
        };
        self.misfits.push(
            &tid,
            Item::span(
                Kind::Detached,
                misfit.label,
                misfit.start_ns,
                misfit.end_ns(),
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Sink for BTreeMap<Vec<u32>, Times> {
        fn take(&mut self, tree: &CallTree<u32>, times: &[Times]) -> io::Result<()> {
            for (node, times) in (0..).zip(times).skip(1) {
                let sums = self.entry(tree.path(node)).or_default();
                sums.count += times.count;
                sums.duration_ns += times.duration_ns;
                sums.total_ns += times.total_ns;
                sums.self_ns += times.self_ns;
            }
            Ok(())
        }
    }

    fn summed(
        items: impl IntoIterator<Item = Item<()>>,
        window: RangeInclusive<i64>,
    ) -> BTreeMap<Vec<u32>, Times> {
        let mut playback = Playback::default();
        items
            .into_iter()
            .for_each(|item| playback.push(&(), item).unwrap());
        let mut paths = BTreeMap::new();
        sum_playback(playback, &window, &mut paths).unwrap();
        paths
    }

    #[test]
    fn a_marker_between_two_wrappers_takes_no_time_twice() {
        let [main, push, marker, pop] = [0, 1, 2, 3];
        let paths = summed(
            [
                Item::span(Kind::Call, main, 0, 100),
                Item::span(Kind::Call, push, 10, 30),
                Item::span(Kind::Marker, marker, 20, 80),
                Item::span(Kind::Call, pop, 70, 90),
            ],
            0..=100,
        );
        assert_eq!(paths[&vec![main]].self_ns, 20);
        let times = paths[&vec![main, marker]];
        assert_eq!(
            (times.count, times.duration_ns, times.total_ns),
            (1, 60, 40)
        );
        assert_eq!(paths.values().map(|times| times.self_ns).sum::<i64>(), 100);
    }

    #[test]
    fn an_open_path_keeps_its_sums_when_the_tree_is_handed_over() {
        let callees = MAX_NODES as u32 + 10;
        let end_ns = 3 * i64::from(callees) + 3;
        let callee = |label| {
            Item::span(
                Kind::Call,
                label,
                3 * i64::from(label),
                3 * i64::from(label) + 2,
            )
        };
        let paths = summed(
            (1..=callees)
                .map(callee)
                .chain([Item::span(Kind::Call, 0, 0, end_ns)]),
            1..=end_ns,
        );
        assert_eq!(paths.len(), callees as usize + 1);
        assert_eq!(paths[&vec![0]].self_ns, end_ns - 1 - 2 * i64::from(callees));
        assert_eq!(paths[&vec![0, callees]].total_ns, 2);
    }
}
