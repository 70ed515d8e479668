//! A long lane is cut into parts, so that the oldest can be removed. A part is named after the
//! offset that its first block would have in the lane file.
//!
//! A reader that begins in the middle needs a *keyframe*: blocks that repeat, as ordinary events
//! with their old times, the spans that are open and the records that still hold. There are two
//! arrangements:
//!
//! - Under `--keep` and `--max-size`, all blocks are in parts, in the folder of the process's rank.
//!   Each part but the first begins with a keyframe, and the lane file holds the names that earlier
//!   parts defined. An empty summary marks where the parts that were not removed begin.
//! - Otherwise the lane file has the first blocks, and any parts lie beside it. There is no
//!   keyframe unless the disk runs short. The oldest blocks are then replaced by a *summary*: their
//!   names, and a keyframe for their end.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use lanescope_sys::folder;
use serde::{Deserialize, Serialize};

use crate::run::lane::Identity;

pub const FOLDER: &str = "window";
/// This empty file appears in the run once whole processes have been removed from it, as `--keep`
/// or `--max-size` asks.
pub const TRIMMED_FILE_NAME: &str = "run.trimmed";
pub const EXTENSION: &str = "part";
pub const SUMMARY_EXTENSION: &str = "summary";

/// The folder for the parts of a rank's processes under a window. Each rank has its own, so that
/// none has to list the whole job's.
pub fn folder_of(run: &Path, rank: Option<u32>) -> PathBuf {
    run.join(FOLDER)
        .join(rank.map_or("no-rank".into(), |rank| format!("rank-{rank}")))
}

/// The parts and summaries of one lane.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneParts {
    pub folder: PathBuf,
    /// The lane file's name without its extension.
    pub stem: String,
    /// The offsets of the parts, in order.
    pub offsets: Vec<u64>,
    /// The offsets before which summaries replace all blocks, in order. Only the last counts; a
    /// kill can leave another.
    pub summaries: Vec<u64>,
}

impl LaneParts {
    /// Describes a lane that has no parts yet.
    pub fn new(run: &Path, identity: &Identity) -> Self {
        let folder = if identity.extras.has_parts {
            folder_of(run, identity.rank)
        } else {
            run.into()
        };
        Self {
            folder,
            stem: identity.file_stem(),
            ..Self::default()
        }
    }

    pub fn part_path(&self, offset: u64) -> PathBuf {
        self.folder
            .join(format!("{}.{offset}.{EXTENSION}", self.stem))
    }

    pub fn summary_path(&self, offset: u64) -> PathBuf {
        self.folder
            .join(format!("{}.{offset}.{SUMMARY_EXTENSION}", self.stem))
    }

    /// The offset before which the current summary replaces all blocks, if there is a summary.
    pub fn summary(&self) -> Option<u64> {
        self.summaries.last().copied()
    }

    /// The offsets of the parts that no summary has replaced.
    pub fn current_offsets(&self) -> &[u64] {
        &self.offsets[self
            .offsets
            .partition_point(|offset| Some(*offset) < self.summary())..]
    }

    /// The offset at which the oldest file with events ends, or `None` if that is the last file.
    /// This is for runs with no window.
    pub fn end_of_oldest(&self) -> Option<u64> {
        self.current_offsets()
            .get(usize::from(self.summary().is_some()))
            .copied()
    }

    /// Lists the summaries and then the parts, the oldest first.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let summaries = self
            .summaries
            .iter()
            .map(|offset| self.summary_path(*offset));
        summaries.chain(self.offsets.iter().map(|offset| self.part_path(*offset)))
    }
}

/// The parts of many lanes by their stems, from one listing of each folder.
#[derive(Default)]
pub struct Index(
    pub HashMap<String, LaneParts, std::hash::BuildHasherDefault<std::hash::DefaultHasher>>,
);

impl Index {
    pub fn of_run(run: &Path) -> Self {
        let window = run.join(FOLDER);
        Self::of_folders(
            folder::names(&window)
                .map(|rank| window.join(rank))
                .chain([run.into()]),
        )
    }

    pub fn of_folders(folders: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut index = Self::default();
        for folder in folders {
            folder::names(&folder).for_each(|name| _ = index.add(&folder, &name));
        }
        for lane in index.0.values_mut() {
            lane.offsets.sort_unstable();
            lane.summaries.sort_unstable();
        }
        index
    }

    /// Adds a part or a summary by its file's name, and ignores any other name.
    fn add(&mut self, folder: &Path, name: &str) -> Option<()> {
        let (rest, extension) = name
            .rsplit_once('.')
            .filter(|(_, extension)| [EXTENSION, SUMMARY_EXTENSION].contains(extension))?;
        let (stem, offset) = rest.rsplit_once('.')?;
        let offset = offset.parse().ok().filter(|offset| *offset < 1 << 62)?;
        let new = || LaneParts {
            folder: folder.into(),
            stem: stem.into(),
            ..LaneParts::default()
        };
        let lane = self.0.entry(stem.into()).or_insert_with(new);
        // A copy may hold a folder twice, as in `rank-0 (1)`. The one with the shorter name is the
        // original.
        if folder.as_os_str().len() < lane.folder.as_os_str().len() {
            *lane = new();
        }
        let offsets = if extension == EXTENSION {
            &mut lane.offsets
        } else {
            &mut lane.summaries
        };
        (lane.folder == folder).then(|| offsets.push(offset))
    }

    /// Takes out the parts of the lane at `path`, which a copy may have renamed.
    pub fn take(&mut self, path: &Path, identity: &Identity) -> Option<LaneParts> {
        self.0
            .remove(&identity.file_stem())
            .or_else(|| self.0.remove(path.file_stem()?.to_str()?))
    }
}
