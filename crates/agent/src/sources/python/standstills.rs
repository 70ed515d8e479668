//! Notes the lines at which a Python thread stands still, so that a hung job shows them even once it has been killed.
//! A span has only its function's first line.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use lanescope_format::record::{PythonLine, Record, Text};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::sampled::{self, PythonFrame, Sampled};
use crate::core::recorder;
use crate::sources::shared::code::memory::SharedMemory;

const PERIOD: Duration = Duration::from_millis(200);
/// Looking takes at most one part in this many of a core, however many threads there are.
const SPARING: u32 = 200;
const MAX_FRAMES: usize = 512;
/// The record must fit a small chunk.
const MAX_PACKED_BYTES: usize = 1900;
const MAX_LINE_TABLE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Standstills {
    due: Option<Instant>,
    /// By tid: a hash of the stack at the last look, and whether the run has that.
    seen: FxHashMap<u32, (u64, bool)>,
}

impl Standstills {
    /// `write` returns whether it had room.
    pub fn look(&mut self, mut write: impl FnMut(Record) -> bool) {
        let started = Instant::now();
        let Some(python) = sampled::get().filter(|_| self.due.is_none_or(|due| due <= started))
        else {
            return;
        };
        if let Ok(memory) = &mut SharedMemory::open() {
            let (mut before, mut frames) = (
                std::mem::take(&mut self.seen),
                Vec::with_capacity(MAX_FRAMES),
            );
            for (tid, state) in python.threads(memory) {
                frames.clear();
                python.frames(state, memory, &mut frames);
                let places = frames
                    .iter()
                    .map(|frame| (frame.key, python.instruction_offset(*frame, memory)));
                let hash = places.fold(0, |hash: u64, place| FxBuildHasher.hash_one((hash, place)));
                let is_told = match before.remove(&tid) {
                    Some((same, true)) if same == hash => true,
                    Some((same, false)) if same == hash && !recorder::is_pause_on() => {
                        write(Record::BlockedThread {
                            tid,
                            frames: Text(&pack(python, &frames, memory)),
                        })
                    }
                    Some((_, true)) => !write(Record::BlockedThread {
                        tid,
                        frames: Text::default(),
                    }),
                    _ => false,
                };
                self.seen.insert(tid, (hash, is_told));
            }
            for (tid, _) in before.into_iter().filter(|(_, (_, is_told))| *is_told) {
                write(Record::BlockedThread {
                    tid,
                    frames: Text::default(),
                });
            }
        }
        self.due = Some(started + PERIOD.max(started.elapsed().min(PERIOD / 20) * SPARING));
    }
}

/// The innermost frame, and as many of the user's own as fit.
fn pack(python: &Sampled, frames: &[PythonFrame], memory: &mut SharedMemory) -> Vec<u8> {
    let (mut packed, mut text, mut table) = (
        Vec::new(),
        Vec::new(),
        Vec::with_capacity(MAX_LINE_TABLE_BYTES),
    );
    for frame in frames {
        text.clear();
        let Some((name_len, first_line)) = python.describe(*frame, memory, &mut text) else {
            continue;
        };
        let (name, file) = text.split_at(name_len);
        let is_library = sampled::is_library(file);
        if packed.is_empty() || !is_library {
            let line = python
                .line(*frame, memory, &mut table)
                .unwrap_or(first_line);
            let more = PythonLine {
                name: Text(name),
                file: Text(file),
                line,
                is_library,
            }
            .pack();
            if packed.len() + more.len() > MAX_PACKED_BYTES {
                break;
            }
            packed.extend(more);
        }
    }
    packed
}
