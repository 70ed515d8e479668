//! Sums the calls on files by their path.

use std::cmp::Reverse;
use std::io;

use lanescope_model::{Batch, FileRequest};
use serde::{Deserialize, Serialize};

use crate::tally::{Key, OVERFLOW_NAME, Sums, Tally};

/// All that the program did with one file.
#[derive(Debug, Serialize)]
pub struct FileUse {
    pub path: String,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// The number of calls of any kind, opens and seeks included.
    pub count: u64,
    pub total_ns: i64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Path(std::sync::Arc<str>);

impl Key for Path {
    fn overflow(&self) -> Self {
        Self(OVERFLOW_NAME.into())
    }
}

impl Sums for Traffic {
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.read_bytes = self.read_bytes.saturating_add(other.read_bytes);
        self.written_bytes = self.written_bytes.saturating_add(other.written_bytes);
    }

    fn weight(&self) -> i64 {
        self.total_ns
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Files(Tally<Path, Traffic>);

impl Files {
    pub fn add(&mut self, batch: &Batch) -> io::Result<()> {
        for op in &batch.file_ops {
            let bytes = op.bytes().unwrap_or(0);
            let is_read = matches!(op.request, FileRequest::Read { .. });
            let traffic = Traffic {
                count: 1,
                total_ns: op.end_ns - op.start_ns,
                read_bytes: if is_read { bytes } else { 0 },
                written_bytes: if is_read { 0 } else { bytes },
            };
            self.0.add(Path(op.path.clone()), traffic);
        }
        self.0.make_room().map(drop)
    }

    pub fn settle(&mut self) -> io::Result<()> {
        self.0.settle()
    }

    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    pub fn into_rows(self) -> io::Result<Vec<FileUse>> {
        let mut rows = self.0.into_rows()?;
        rows.sort_by_cached_key(|(path, traffic)| (Reverse(traffic.total_ns), path.0.clone()));
        let row = |(Path(path), traffic): (Path, _)| FileUse {
            path: path.to_string(),
            traffic,
        };
        Ok(rows.into_iter().map(row).collect())
    }
}
