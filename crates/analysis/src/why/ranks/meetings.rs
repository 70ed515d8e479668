//! Keeps the matched collectives and messages as dependencies between ranks, for the replay.

use std::io;

use lanescope_model::ProcessId;
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::matching::Part;

/// One rank's coming to a collective or a message, or its leaving. It can leave no earlier than
/// all those that had come by then.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Attendance {
    pub time_ns: i64,
    pub process: ProcessId,
    pub meeting: u64,
    /// The number of rows that the meeting has in all.
    pub rows: u32,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Comes,
    Leaves,
    /// A kernel begins, which leaves by ending. It waits for the last rank for this long.
    KernelBegins {
        wait_ns: i64,
    },
}

impl Keyed for Attendance {
    type Key = (i64, bool);

    fn key(&self) -> Self::Key {
        (self.time_ns, self.stage == Stage::Leaves)
    }
}

#[derive(Default)]
pub struct Meetings {
    pub rows: Sorter<Attendance>,
    count: u64,
}

impl Meetings {
    fn add(&mut self, rows: &[(ProcessId, i64, Stage)]) -> io::Result<()> {
        self.count += 1;
        rows.iter().try_for_each(|&(process, time_ns, stage)| {
            self.rows.push(Attendance {
                time_ns,
                process,
                meeting: self.count,
                rows: rows.len() as u32,
                stage,
            })
        })
    }

    pub fn add_collective(&mut self, parts: &[Part]) -> io::Result<()> {
        let last_ns = parts.iter().map(|part| part.start_ns).max().unwrap_or(0);
        let mut rows = Vec::with_capacity(2 * parts.len());
        for part in parts {
            if part.is_on_device {
                let wait_ns = last_ns.min(part.end_ns) - part.start_ns;
                rows.push((part.process, part.start_ns, Stage::KernelBegins { wait_ns }));
            } else {
                rows.push((part.process, part.start_ns, Stage::Comes));
                rows.push((part.process, part.end_ns, Stage::Leaves));
            }
        }
        self.add(&rows)
    }

    pub fn add_message(&mut self, send: Part, receive: Part) -> io::Result<()> {
        let rows = [
            (send.process, send.position, Stage::Comes),
            (receive.process, receive.end_ns, Stage::Leaves),
            (receive.process, receive.position, Stage::Comes),
            (send.process, send.end_ns, Stage::Leaves),
        ];
        // A send that is buffered does not depend on its receiver.
        let has_waited = (send.start_ns..=send.end_ns).contains(&receive.position);
        self.add(&rows[..if has_waited { 4 } else { 2 }])
    }
}
