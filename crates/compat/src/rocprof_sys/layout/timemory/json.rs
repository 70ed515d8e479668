//! The JSON document, a node at a time. Each metric has the same calls in two layouts: `ranks`
//! lists them depth first, and `graph` or `mpi` nests them.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;

use super::metrics::{Metric, Numbers};
use super::{Profile, Rank, hash};

#[derive(Serialize)]
struct Listed {
    hash: u64,
    prefix: String,
    depth: usize,
    #[serde(flatten)]
    numbers: Numbers,
    rolling_hash: u64,
}

#[derive(Serialize)]
struct Nested<'a> {
    hash: u64,
    prefix: &'a str,
    tid: [usize; 1],
    pid: [u32; 1],
    depth: usize,
    is_dummy: bool,
    inclusive: Numbers,
    exclusive: Numbers,
}

fn separator(index: usize) -> &'static str {
    if index == 0 { "" } else { "," }
}

impl Profile {
    pub fn write_json(&self, metrics: &[&Metric], out: &mut dyn Write) -> io::Result<()> {
        write!(out, "{{\"timemory\":{{")?;
        for (index, metric) in metrics.iter().enumerate() {
            write!(out, "{}\n\"{}\":", separator(index), metric.name)?;
            self.write_metric(metric, out)?;
        }
        write!(out, "}}")?;
        if let Some(troubles) = &self.troubles {
            write!(out, ",\n\"lanescope\":{troubles}")?;
        }
        writeln!(out, "}}")
    }

    fn write_metric(&self, metric: &Metric, out: &mut dyn Write) -> io::Result<()> {
        let name = metric.name;
        let (unit, unit_value) = metric.unit(&self.options);
        let ranks = self.sums.ranks.len();
        let threads = self
            .sums
            .ranks
            .iter()
            .map(|rank| rank.locations_of(metric).count())
            .max()
            .unwrap_or(0);
        let (number, aliases) = metric.builtin.unwrap_or((-1, &[]));
        let ids: Vec<_> = aliases.iter().chain([&name]).collect();
        let head = json!({
            "properties": {"value": number, "enum": name.to_uppercase(), "id": name, "ids": ids},
            "type": name, "description": metric.description, "unit_value": unit_value, "unit_repr": unit,
            "thread_scope_only": false, "thread_count": threads, "concurrency": threads,
            "mpi_size": ranks, "upcxx_size": 1, "process_count": ranks, "num_ranks": ranks,
        });
        out.write_all(head.to_string().trim_end_matches('}').as_bytes())?;
        // Hatchet reads several threads only where there are ranks, for any of the file's metrics.
        let is_alone = ranks == 1
            && self.sums.ranks[0]
                .locations
                .iter()
                .all(|location| location.thread == 0);
        if self.options.has_list_layout {
            self.write_ranks("ranks", out, |number, rank, out| {
                self.write_list(number, rank, metric, out)
            })?;
        }
        if self.options.has_tree_layout {
            let key = if is_alone { "graph" } else { "mpi" };
            self.write_ranks(key, out, |_, rank, out| self.write_tree(rank, metric, out))?;
        }
        write!(out, "}}")
    }

    fn write_ranks(
        &self,
        key: &str,
        out: &mut dyn Write,
        write: impl Fn(usize, &Rank, &mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        write!(out, ",\n\"{key}\":[")?;
        for (number, rank) in self.sums.ranks.iter().enumerate() {
            write!(out, "{}", separator(number))?;
            write(number, rank, out)?;
        }
        write!(out, "]")
    }

    fn write_list(
        &self,
        number: usize,
        rank: &Rank,
        metric: &Metric,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let size: usize = rank
            .locations_of(metric)
            .map(|location| location.nodes)
            .sum();
        write!(out, "{{\"rank\":{number},\"graph_size\":{size},\"graph\":[")?;
        // The sums of the hashes along the present path.
        let mut path = vec![0_u64];
        let mut count = 0;
        self.walk(rank, metric, |visit| {
            let hash = hash(visit.label);
            let depth = visit.depth;
            path.truncate(depth + 1);
            let rolling_hash = *path.push_mut(path[depth].wrapping_add(hash));
            let numbers = metric.numbers(&visit, visit.cell.inclusive, &self.options);
            writeln!(out, "{}", separator(count))?;
            count += 1;
            let node = Listed {
                hash,
                prefix: visit.prefix(rank.thread_width()),
                depth,
                numbers,
                rolling_hash,
            };
            Ok(serde_json::to_writer(&mut *out, &node)?)
        })?;
        write!(out, "]}}")
    }

    fn write_tree(&self, rank: &Rank, metric: &Metric, out: &mut dyn Write) -> io::Result<()> {
        // How many nodes have their list of children open.
        let mut open = 0;
        let mut begin = |node: Nested, out: &mut dyn Write| {
            let ended = open - node.depth;
            open = node.depth + 1;
            write!(
                out,
                "{}{}\n{{\"node\":",
                "]}".repeat(ended),
                separator(ended)
            )?;
            serde_json::to_writer(&mut *out, &node)?;
            write!(out, ",\"children\":[")
        };
        let root = || Nested {
            hash: 0,
            prefix: "unknown-hash=0",
            tid: [0],
            pid: [rank.pid],
            depth: 0,
            is_dummy: false,
            inclusive: Numbers::zero(),
            exclusive: Numbers::zero(),
        };
        write!(out, "[")?;
        begin(root(), out)?;
        self.walk(rank, metric, |visit| {
            let [inclusive, exclusive] = [visit.cell.inclusive, visit.cell.exclusive]
                .map(|times| metric.numbers(&visit, times, &self.options));
            let hash = hash(visit.label);
            let prefix = visit.label;
            let tid = [visit.thread];
            let depth = visit.depth + 1;
            begin(
                Nested {
                    hash,
                    prefix,
                    tid,
                    depth,
                    inclusive,
                    exclusive,
                    ..root()
                },
                out,
            )
        })?;
        write!(out, "{}]", "]}".repeat(open))
    }
}
