//! How many bytes each agent has allocated over time. A free does not say how much it gives back,
//! so it is paired with its allocation by a sort, however many are live at once.

use std::io;

use anyhow::Result;
use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::records::Stamp;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Block {
    agent: usize,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Call {
    address: u64,
    stamp: Stamp,
    /// What was allocated, or `None` for a free.
    taken: Option<Block>,
}

impl Keyed for Call {
    type Key = (u64, i64);

    /// An address is in use from the end of its allocation to the start of its free.
    fn key(&self) -> Self::Key {
        (
            self.address,
            if self.taken.is_some() {
                self.stamp.end_ns
            } else {
                self.stamp.start_ns
            },
        )
    }
}

#[derive(Serialize, Deserialize)]
struct Change {
    time_ns: i64,
    block: Block,
    is_free: bool,
}

impl Keyed for Change {
    type Key = i64;

    fn key(&self) -> i64 {
        self.time_ns
    }
}

#[derive(Default)]
pub struct Allocated(Sorter<Call>);

impl Allocated {
    /// Adds an allocation, or a free if `agent` is `None`.
    pub fn add(
        &mut self,
        stamp: Stamp,
        agent: Option<usize>,
        address: u64,
        bytes: u64,
    ) -> io::Result<()> {
        self.0.push(Call {
            address,
            stamp,
            taken: agent.map(|agent| Block { agent, bytes }),
        })
    }

    /// Gives the agent, the time and the agent's new total for each change, in order of time.
    pub fn finish(self, mut give: impl FnMut(usize, i64, u64) -> Result<()>) -> Result<()> {
        let mut changes = Sorter::default();
        let mut live = None;
        self.0.drain(
            |Call {
                 address,
                 stamp,
                 taken,
             }| {
                let earlier = std::mem::replace(&mut live, taken.map(|block| (address, block)));
                let freed = earlier
                    .filter(|(live_address, _)| *live_address == address)
                    .map(|(_, block)| block);
                let Some(block) = taken.or(freed) else {
                    return Ok(());
                };
                changes.push(Change {
                    time_ns: stamp.end_ns,
                    block,
                    is_free: taken.is_none(),
                })
            },
        )?;
        let mut changes = changes.into_sorted()?;
        let mut totals = FxHashMap::<usize, u64>::default();
        while let Some(Change {
            time_ns,
            block: Block { agent, bytes },
            is_free,
        }) = changes.pop()?
        {
            let total = totals.entry(agent).or_default();
            *total = if is_free {
                total.saturating_sub(bytes)
            } else {
                total.saturating_add(bytes)
            };
            give(agent, time_ns, *total)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_gives_back_its_own_allocation_in_whatever_order_they_come() {
        let mut allocated = Allocated::default();
        let calls = [
            (40, None, 7, 0),
            (10, Some(1), 7, 100),
            (20, Some(1), 9, 5),
            (30, None, 8, 0),
            (50, Some(1), 7, 1),
        ];
        for (time_ns, agent, address, bytes) in calls {
            let stamp = Stamp {
                tid: 1,
                start_ns: time_ns,
                end_ns: time_ns,
                correlation: 0,
            };
            allocated.add(stamp, agent, address, bytes).unwrap();
        }
        let mut totals = Vec::new();
        let note = |_, time_ns, total| {
            totals.push((time_ns, total));
            Ok(())
        };
        allocated.finish(note).unwrap();
        assert_eq!(totals, [(10, 100), (20, 105), (40, 5), (50, 6)]);
    }
}
