//! Finds the innermost pushed range around each kernel's launch. Ranges come as they end, which may
//! be long after their kernels, so both are sorted.

use std::cmp::Reverse;

use anyhow::Result;
use lanescope_model::Span;
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::records::{Dispatch, Stamp};

#[derive(Serialize, Deserialize)]
enum Entry {
    Range {
        tid: u32,
        start_ns: i64,
        end_ns: i64,
        number: usize,
    },
    Kernel {
        launch_ns: i64,
        stamp: Stamp,
        dispatch: Dispatch,
    },
}

impl Keyed for Entry {
    type Key = (u32, i64, Reverse<i64>);

    fn key(&self) -> Self::Key {
        match *self {
            Self::Range {
                tid,
                start_ns,
                end_ns,
                ..
            } => (tid, start_ns, Reverse(end_ns)),
            Self::Kernel {
                launch_ns, stamp, ..
            } => (stamp.tid, launch_ns, Reverse(launch_ns)),
        }
    }
}

#[derive(Default)]
pub struct Renaming(Sorter<Entry>);

impl Renaming {
    pub fn add_range(
        &mut self,
        &Span {
            tid,
            start_ns,
            end_ns,
            ..
        }: &Span,
        number: usize,
    ) -> Result<()> {
        Ok(self.0.push(Entry::Range {
            tid,
            start_ns,
            end_ns,
            number,
        })?)
    }

    pub fn add_kernel(&mut self, launch_ns: i64, stamp: Stamp, dispatch: Dispatch) -> Result<()> {
        Ok(self.0.push(Entry::Kernel {
            launch_ns,
            stamp,
            dispatch,
        })?)
    }

    pub fn finish(self, mut give: impl FnMut(Stamp, Dispatch) -> Result<()>) -> Result<()> {
        let mut entries = self.0.into_sorted()?;
        let mut open = Vec::new();
        while let Some(entry) = entries.pop()? {
            let (thread, now_ns, _) = entry.key();
            while open
                .pop_if(|(tid, end_ns, _)| *tid != thread || *end_ns <= now_ns)
                .is_some()
            {}
            match entry {
                Entry::Range {
                    tid,
                    end_ns,
                    number,
                    ..
                } => open.push((tid, end_ns, number)),
                Entry::Kernel {
                    stamp, dispatch, ..
                } => {
                    let region = open
                        .last()
                        .map(|(.., number)| *number)
                        .filter(|number| *number > 0);
                    give(stamp, Dispatch { region, ..dispatch })?;
                }
            }
        }
        Ok(())
    }
}
