//! Turns a process's samples of stacks and of lines into rows.

use std::sync::Arc;

use lanescope_format::record::code;
use lanescope_format::record::{self, PythonLine, SiteId};
use rustc_hash::FxHashMap;

use super::clock::TIME_LIMIT;
use super::definitions::Definitions;
use lanescope_model::{Sample, Site, SiteRef, Sites, text};

/// Past this many bytes of stacks the table of them starts afresh.
const MAX_REMEMBERED_BYTES: usize = 32 << 20;
/// The site of a sampled line is never released, so only this many lines are told apart.
const MAX_PYTHON_LINES: usize = 1 << 20;

pub fn site_of(line: PythonLine) -> Site {
    Site {
        file: text::unless_empty(line.file.0),
        line: Some(line.line),
        is_library: line.is_library,
        ..Site::named(&text::from_bytes(line.name.0))
    }
}

#[derive(Clone)]
struct Stack {
    text: Arc<str>,
    functions: Arc<[SiteRef]>,
    leaf: SiteRef,
    users_line: SiteRef,
}

#[derive(Default)]
pub struct Samples {
    /// The stacks that have been spelled out, by their bytes in a record.
    stacks: FxHashMap<Box<[u8]>, Stack>,
    remembered_bytes: usize,
    python_lines: FxHashMap<(SiteRef, u32), SiteRef>,
    /// The lines that records spell out, by their bytes.
    described_lines: FxHashMap<Vec<u8>, SiteRef>,
    described_bytes: usize,
    /// Counts the samples whose line found no room.
    pub without_line: u64,
}

impl Samples {
    pub fn row(
        &mut self,
        sample: record::Sample,
        time_ns: i64,
        definitions: &Definitions,
        sites: &mut Sites,
    ) -> Sample {
        let Stack {
            text,
            functions,
            leaf,
            users_line,
        } = self.stack(sample.frames, definitions, sites);
        Sample {
            tid: sample.tid,
            time_ns,
            stack: text,
            functions,
            weight_ns: sample.weight_ns.min(TIME_LIMIT as u64) as i64,
            on_cpu: sample.on_cpu,
            location: self.python_line(leaf, sample.line, sites),
            user_location: users_line,
        }
    }

    fn stack(&mut self, frames: record::Text, definitions: &Definitions, sites: &Sites) -> Stack {
        if let Some(stack) = self.stacks.get(frames.0) {
            return stack.clone();
        }
        let ids: Vec<SiteId> = code::unpack(frames).unwrap_or_default();
        let functions: Arc<[_]> = ids
            .iter()
            .flat_map(|id| definitions.functions_at(*id))
            .copied()
            .collect();
        let text = Sample::join(functions.iter().map(|function| &*sites[*function].name)).into();
        let stack = Stack {
            text,
            functions,
            leaf: definitions.location(ids.last().copied()),
            users_line: definitions.users_line(&ids).unwrap_or(SiteRef::UNKNOWN),
        };
        self.remembered_bytes += size_of::<Stack>() + stack.text.len() + 8 * stack.functions.len();
        if self.remembered_bytes > MAX_REMEMBERED_BYTES {
            self.stacks.clear();
            self.remembered_bytes = 0;
        }
        self.stacks.insert(frames.0.into(), stack.clone());
        stack
    }

    /// Returns the site of a line that a record spells out.
    pub fn described_line(&mut self, line: PythonLine, sites: &mut Sites) -> SiteRef {
        let packed = line.pack();
        if let Some(site) = self.described_lines.get(&packed) {
            return *site;
        }
        if self.described_bytes > MAX_REMEMBERED_BYTES {
            self.without_line += 1;
            return SiteRef::UNKNOWN;
        }
        self.described_bytes += size_of::<Site>() + 2 * packed.len();
        let site = sites.add(site_of(line));
        self.described_lines.insert(packed, site);
        site
    }

    /// Returns the site of a line of a Python function.
    pub fn python_line(&mut self, function: SiteRef, line: u32, sites: &mut Sites) -> SiteRef {
        if line == 0 {
            return function;
        }
        if self.python_lines.len() == MAX_PYTHON_LINES
            && !self.python_lines.contains_key(&(function, line))
        {
            self.without_line += 1;
            return function;
        }
        let site = || {
            sites.add(Site {
                line: Some(line),
                ..sites[function].clone()
            })
        };
        *self
            .python_lines
            .entry((function, line))
            .or_insert_with(site)
    }
}
