//! Removes the oldest events of a run, for `--keep` and `--max-size` or to leave the disk's reserve
//! free. The recording processes do this themselves, so no launcher is needed.
//!
//! Ages come from the file system's own times, which hold even where its clock is not this host's.

pub mod ended;
mod removal;
pub mod window;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::run::disk::Room;
use crate::run::lane::{self, Backlog, LaneHeader};
use crate::run::parts::LaneParts;

/// The extension of the empty files whose times say when a folder may next be swept.
pub const PACE_EXTENSION: &str = "swept";
const DISK_BLOCK_BYTES: u64 = 4096;

struct File {
    path: PathBuf,
    bytes: u64,
    written: SystemTime,
}

impl File {
    fn at(path: PathBuf) -> Option<Self> {
        let known = path.metadata().ok()?;
        Some(Self {
            path,
            bytes: known.len().next_multiple_of(DISK_BLOCK_BYTES),
            written: known.modified().ok()?,
        })
    }
}

/// The files of one process's lane.
struct LaneFiles {
    file: File,
    names: LaneParts,
    /// The lane's parts, the oldest first.
    parts: Vec<Part>,
    summary_bytes: u64,
}

struct Part {
    file: File,
    offset: u64,
}

/// Whether a lane's process has ended, and how.
#[derive(PartialEq)]
enum Fate {
    MayGoOn,
    Succeeded,
    Failed,
}

impl LaneFiles {
    fn of(run: &Path, names: LaneParts) -> Option<Self> {
        let file = File::at(run.join(format!("{}.{}", names.stem, lane::EXTENSION)))?;
        let part = |offset: &u64| {
            Some(Part {
                file: File::at(names.part_path(*offset))?,
                offset: *offset,
            })
        };
        let parts = names.offsets.iter().filter_map(part).collect();
        let summary = names
            .summary()
            .and_then(|offset| File::at(names.summary_path(offset)));
        Some(Self {
            file,
            parts,
            summary_bytes: summary.map_or(0, |file| file.bytes),
            names,
        })
    }

    /// The file that holds the lane's newest events.
    fn last(&self) -> &File {
        self.parts.last().map_or(&self.file, |part| &part.file)
    }

    fn fate(&self) -> Fate {
        let Some((identity, status)) = LaneHeader::of(&self.file.path) else {
            return Fate::MayGoOn;
        };
        match status.exit {
            _ if status.backlog != Backlog::None || identity.is_running() => Fate::MayGoOn,
            None if !identity.is_on_this_host() => Fate::MayGoOn,
            Some(0) => Fate::Succeeded,
            _ if self.parts.iter().all(|part| part.file.bytes == 0) => Fate::Succeeded,
            _ => Fate::Failed,
        }
    }

    /// Removes a part under a window, where the next part's keyframe has all that is needed. An
    /// empty summary tells readers that the part is gone on purpose.
    fn remove_closed_part(&self, index: usize) -> std::io::Result<()> {
        let _ = fs::File::create(self.names.summary_path(self.parts[index + 1].offset));
        let _ = fs::remove_file(self.names.summary_path(self.parts[index].offset));
        fs::remove_file(&self.parts[index].file.path)
    }

    fn total_bytes(&self) -> u64 {
        self.file.bytes
            + self.summary_bytes
            + self.parts.iter().map(|part| part.file.bytes).sum::<u64>()
    }
}

/// Runs `sweep`, unless some process has run one under this `name` a moment ago.
///
/// A sweep looks at every process of a run, and every process may want one. So each is followed by
/// a pause in proportion to its length, and a run with many processes spends no larger a share of
/// its time on them.
fn paced<T>(run: &Path, name: &str, room: Room, sweep: impl FnOnce() -> T) -> Option<T> {
    const PAUSE_PER_SWEEP: u32 = 10;
    /// A time that is further ahead than this comes from a clock that is wrong.
    const MAX_PAUSE: Duration = Duration::from_secs(60);
    /// With less than this free there is no time for a pause. Sweeps are short then, since they
    /// leave few processes.
    const URGENT_BYTES: u64 = 8 << 20;
    let path = run.join(format!("{name}.{PACE_EXTENSION}"));
    let pause_left = path
        .metadata()
        .and_then(|file| file.modified())
        .map(|end| end.duration_since(SystemTime::now()));
    let is_urgent = room.free < URGENT_BYTES.min(room.reserve / 4 * 3);
    if !is_urgent && matches!(pause_left, Ok(Ok(left)) if left <= MAX_PAUSE) {
        return None;
    }
    let started = Instant::now();
    let result = sweep();
    let end = SystemTime::now() + MAX_PAUSE.min(started.elapsed() * PAUSE_PER_SWEEP);
    let _ = fs::File::create(path).and_then(|file| file.set_modified(end));
    Some(result)
}
