//! Finds a trace's files and their formats. The first bytes decide, since names are often wrong.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use lanescope_trace::text;

use crate::{Error, Result, rocprof};

const BUFFER_LEN: usize = 1 << 16;
const SNIFFED_LEN: u64 = 8 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Any other JSON, which only reading it can tell from a trace.
    Chrome,
    RocprofJson,
    RocprofCsv {
        header_at: u64,
        delimiter: u8,
    },
    Unknown,
}

pub struct Input {
    pub path: PathBuf,
    pub name: String,
    pub len: u64,
    pub format: Format,
}

pub fn list(path: &Path) -> Result<Vec<Input>> {
    let paths =
        if path.is_dir() { candidates_in(path).map_err(unreadable(path))? } else { vec![path.into()] };
    paths.into_iter().map(|path| Input::new(&path).map_err(unreadable(&path))).collect()
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Unreadable { path: path.into(), cause }
}

fn file_name(path: &Path) -> String {
    text::from_bytes(path.file_name().unwrap_or_default().as_encoded_bytes())
}

/// rocprofv3's `*_stats.csv` only sum up the files beside them.
fn candidates_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = file_name(path).to_lowercase();
        let name = name.trim_end_matches(".gz");
        path.is_file() && (name.ends_with(".json") || name.ends_with(".csv") && !name.ends_with("_stats.csv"))
    });
    paths.sort();
    Ok(paths)
}

impl Input {
    fn new(path: &Path) -> io::Result<Self> {
        let mut start = Vec::new();
        // What comes before any damage decides.
        let _ = decompressed(path)?.take(SNIFFED_LEN).read_to_end(&mut start);
        Ok(Self {
            path: path.into(),
            name: file_name(path),
            len: path.metadata()?.len(),
            format: format_of(&start),
        })
    }

    /// From where the format's own text begins.
    pub fn content(&self) -> Result<Box<dyn BufRead>> {
        let mut content = decompressed(&self.path).map_err(unreadable(&self.path))?;
        if let Format::RocprofCsv { header_at, .. } = self.format {
            io::copy(&mut content.by_ref().take(header_at), &mut io::sink())
                .map_err(unreadable(&self.path))?;
        }
        Ok(content)
    }
}

fn format_of(start: &[u8]) -> Format {
    match start.trim_ascii_start() {
        [b'{', rest @ ..]
            if rest.split(|byte| *byte == b'"').nth(1) == Some(rocprof::json::ROOT_KEY.as_bytes()) =>
        {
            Format::RocprofJson
        }
        [b'{' | b'[', ..] => Format::Chrome,
        _ => rocprof::csv::find_header(start).map_or(Format::Unknown, |(at, delimiter)| Format::RocprofCsv {
            header_at: at as u64,
            delimiter,
        }),
    }
}

/// Also without a byte order mark.
fn decompressed(path: &Path) -> io::Result<Box<dyn BufRead>> {
    const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
    const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
    let mut content: Box<dyn BufRead> = Box::new(BufReader::with_capacity(BUFFER_LEN, File::open(path)?));
    if content.fill_buf()?.starts_with(GZIP_MAGIC) {
        content = Box::new(BufReader::with_capacity(BUFFER_LEN, MultiGzDecoder::new(content)));
    }
    if content.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        content.consume(BYTE_ORDER_MARK.len());
    }
    Ok(content)
}
