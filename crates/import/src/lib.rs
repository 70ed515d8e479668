//! Reads other tools' traces into the tables. A module for each format gives its events, in any order, to
//! the `store`, which sorts, nests and links them in bounded memory.

mod chrome;
mod json;
mod store;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use lanescope_trace::Trace;

use self::store::Store;

pub type Result<T> = std::result::Result<T, Error>;

/// Why nothing can be read. Damage is not among these: it becomes a loss, and reading goes on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}\n  fix: check the path and its permissions")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "{0} is not a run, nor another trace that lanescope reads\n  \
         fix: give the folder that `lanescope record` made, a PyTorch profiler or Chrome JSON file (gzipped or \
         not), or a folder of such files"
    )]
    Unknown(PathBuf),
    #[error("cannot read {path}: {limit}\n  fix: the file is probably damaged; write or copy it again")]
    OverLimit { path: PathBuf, limit: json::Limit },
    #[error("cannot sort the trace in a temporary file: {0}\n  fix: set TMPDIR to a folder with free space")]
    Spill(#[from] io::Error),
}

/// Opens a file, or a folder whose files each hold a rank.
pub fn open(path: &Path) -> Result<Trace> {
    let files =
        if path.is_dir() { json_files_in(path).map_err(unreadable(path))? } else { vec![path.into()] };
    let (mut store, mut size_bytes, mut found_trace) = (Store::default(), 0, false);
    for file in files {
        let (input, file_len) = decompressed(&file).map_err(unreadable(&file))?;
        if chrome::read(&file, input, &mut store)? {
            (size_bytes, found_trace) = (size_bytes + file_len, true);
        } else {
            store.lose(format!("{} is no trace, and was left out", file_name(&file)), 1, "");
        }
    }
    if !found_trace {
        return Err(Error::Unknown(path.into()));
    }
    Ok(Trace::new(store.finish(size_bytes)?))
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Unreadable { path: path.into(), cause }
}

fn file_name(path: &Path) -> String {
    lanescope_trace::text::from_bytes(path.file_name().unwrap_or_default().as_encoded_bytes())
}

fn json_files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.is_file() && file_name(file).to_lowercase().trim_end_matches(".gz").ends_with(".json")
    });
    files.sort();
    Ok(files)
}

/// The file's content and its size on disk. The first bytes decide, since names are often wrong.
fn decompressed(path: &Path) -> io::Result<(Box<dyn BufRead>, u64)> {
    const BUFFER_LEN: usize = 1 << 16;
    const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
    let file = File::open(path)?;
    let file_len = file.metadata()?.len();
    let mut input = BufReader::with_capacity(BUFFER_LEN, file);
    if input.fill_buf()?.starts_with(GZIP_MAGIC) {
        return Ok((Box::new(BufReader::with_capacity(BUFFER_LEN, MultiGzDecoder::new(input))), file_len));
    }
    Ok((Box::new(input), file_len))
}
