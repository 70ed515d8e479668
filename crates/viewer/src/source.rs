//! The lines around a place in the source. A trace can name any path, so only files under allowed
//! folders are read.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use lanescope_model::text;
use serde::Serialize;

use crate::index::Label;

const MAX_FILE_BYTES: u64 = 16 << 20;
const LINES_AROUND: usize = 40;
const MAX_LINE_BYTES: usize = 1000;

/// The folders whose files the page may show.
pub struct Sources {
    /// The paths are canonical.
    folders: Vec<PathBuf>,
}

#[derive(Serialize)]
pub struct Excerpt {
    /// The path on this machine, which may differ from that in the trace.
    path: String,
    first_line: usize,
    lines: Vec<String>,
}

impl Sources {
    pub fn under(folders: impl IntoIterator<Item = PathBuf>) -> io::Result<Self> {
        Ok(Self {
            folders: folders
                .into_iter()
                .map(std::fs::canonicalize)
                .collect::<io::Result<_>>()?,
        })
    }

    /// Returns the canonical path if it is a file under an allowed folder. A link counts as its
    /// target.
    fn allow(&self, path: &Path) -> Option<PathBuf> {
        let is_allowed = |path: &PathBuf| {
            self.folders.iter().any(|folder| path.starts_with(folder)) && path.is_file()
        };
        path.canonicalize().ok().filter(is_allowed)
    }

    /// The user's own code may have run in another folder, so the ends of its path are tried too,
    /// the longest first.
    fn locate(&self, file: &Path, is_library: bool) -> Option<PathBuf> {
        let names: Vec<_> = file
            .components()
            .filter(|part| matches!(part, Component::Normal(_)))
            .collect();
        let ends = (0..names.len())
            .map(|skipped| PathBuf::from_iter(&names[skipped..]))
            .take_while(|_| !is_library);
        let moved = ends.flat_map(|end| self.folders.iter().map(move |folder| folder.join(&end)));
        // If the file is here but is not allowed, an allowed one of the same name is another file.
        self.allow(file).or_else(|| {
            moved
                .take_while(|_| !file.exists())
                .find_map(|path| self.allow(&path))
        })
    }

    pub(crate) fn excerpt(&self, label: &Label) -> Option<Excerpt> {
        let path = self.locate(Path::new(label.file.as_deref()?), label.library)?;
        let mut bytes = Vec::new();
        File::open(&path)
            .ok()?
            .take(MAX_FILE_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        let skipped = (label.line? as usize).saturating_sub(LINES_AROUND + 1);
        let lines = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .skip(skipped)
            .take(2 * LINES_AROUND + 1);
        Some(Excerpt {
            path: path.display().to_string(),
            first_line: skipped + 1,
            lines: lines
                .map(|line| {
                    text::from_bytes(line[..line.len().min(MAX_LINE_BYTES)].trim_ascii_end())
                })
                .collect(),
        })
    }
}
