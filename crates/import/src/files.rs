//! Finds a trace's files and their formats. The first bytes decide, since names are often wrong.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use lanescope_otf2::{Anchor, Paths};
use lanescope_trace::{LossCode, Progress, text};
use tempfile::NamedTempFile;

use crate::store::Store;
use crate::{Error, Result, perfetto, rocprof};

const BUFFER_LEN: usize = 1 << 16;
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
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
    Perfetto,
    Sqlite,
    /// The anchor of an archive.
    Otf2,
    Unknown,
}

pub struct Input {
    pub path: PathBuf,
    pub name: String,
    pub len: u64,
    pub format: Format,
    pub progress: Progress,
}

pub fn list(path: &Path, store: &mut Store) -> Result<Vec<Input>> {
    let paths =
        if path.is_dir() { candidates_in(path, store).map_err(unreadable(path))? } else { vec![path.into()] };
    paths.into_iter().map(|path| Input::new(&path).map_err(unreadable(&path))).collect()
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Unreadable { path: path.into(), cause }
}

fn file_name(path: &Path) -> String {
    text::from_bytes(path.file_name().unwrap_or_default().as_encoded_bytes())
}

fn candidates_in(folder: &Path, store: &mut Store) -> io::Result<Vec<PathBuf>> {
    let entries = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // An archive has a folder and a file of its own, and Score-P adds its profile and its settings.
    let (mut paths, has_archive) = (Vec::new(), entries.iter().any(|path| Paths::is_anchor(path)));
    let is_rocprof_sys = entries.iter().any(|path| rocprof::outputs::is_rocprof_sys(&file_name(path)));
    for path in entries {
        let name = file_name(&path).to_lowercase();
        let (is_packed, name) = (name.ends_with(".gz"), name.trim_end_matches(".gz"));
        // rocprofv3's statistics and rocprof-sys's profiles only sum up the files beside them.
        if name.starts_with('.')
            || name.ends_with("_stats.csv")
            || is_rocprof_sys && rocprof::outputs::is_digest(name)
        {
            continue;
        }
        let has_known_ending =
            [".json", ".csv", ".sqlite", ".db", ".otf2"].iter().any(|end| name.ends_with(end));
        // Perfetto's writers agree on no ending.
        let is_perfetto = || Input::new(&path).is_ok_and(|input| input.format == Format::Perfetto);
        if !path.is_file() || !has_known_ending && !is_perfetto() {
            let reason = "subfolders, and files that are not .json, .csv, .sqlite, .db, .otf2 or Perfetto's, were not read";
            store.lose(
                LossCode::NotRead,
                reason.into(),
                (!has_archive).into(),
                "if one is a trace, give its own path",
            );
        } else if is_packed && path.with_extension("").is_file() {
            store.lose(
                LossCode::Duplicate,
                "gzipped files were left out for the unpacked ones beside them".into(),
                1,
                "",
            );
        } else {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

impl Input {
    fn new(path: &Path) -> io::Result<Self> {
        let mut start = Vec::new();
        // What comes before any damage decides.
        let _ = decompressed(path, Progress::default())?.take(SNIFFED_LEN).read_to_end(&mut start);
        Ok(Self {
            path: path.into(),
            name: file_name(path),
            len: crate::size_on_disk(path),
            format: format_of(&start),
            progress: Progress::default(),
        })
    }

    /// From where the format's own text begins.
    pub fn content(&self) -> Result<Box<dyn BufRead>> {
        let mut content = decompressed(&self.path, self.progress.clone()).map_err(unreadable(&self.path))?;
        if let Format::RocprofCsv { header_at, .. } = self.format {
            io::copy(&mut content.by_ref().take(header_at), &mut io::sink())
                .map_err(unreadable(&self.path))?;
        }
        Ok(content)
    }

    /// For SQLite, which must seek.
    pub fn unpacked(&self) -> Result<Unpacked<'_>> {
        let mut start = [0; SQLITE_MAGIC.len()];
        File::open(&self.path)
            .and_then(|mut file| file.read_exact(&mut start))
            .map_err(unreadable(&self.path))?;
        if start == SQLITE_MAGIC {
            return Ok(Unpacked::Itself(&self.path));
        }
        let (mut content, mut copy) = (self.content()?, NamedTempFile::new().map_err(Error::Spill)?);
        // If it is cut, SQLite will say so.
        while let Ok(bytes @ [_, ..]) = content.fill_buf() {
            let len = copy.write(bytes).map_err(Error::Spill)?;
            content.consume(len);
        }
        Ok(Unpacked::Copy(copy))
    }
}

pub enum Unpacked<'a> {
    Itself(&'a Path),
    Copy(NamedTempFile),
}

impl Unpacked<'_> {
    pub fn path(&self) -> &Path {
        match self {
            Self::Itself(path) => path,
            Self::Copy(file) => file.path(),
        }
    }
}

fn format_of(start: &[u8]) -> Format {
    match start.trim_ascii_start() {
        _ if Anchor::is_start(start) => Format::Otf2,
        _ if perfetto::is_start(start) => Format::Perfetto,
        [b'{', rest @ ..]
            if rest.split(|byte| *byte == b'"').nth(1) == Some(rocprof::json::ROOT_KEY.as_bytes()) =>
        {
            Format::RocprofJson
        }
        [b'{' | b'[', ..] => Format::Chrome,
        _ if start.starts_with(SQLITE_MAGIC) => Format::Sqlite,
        _ => rocprof::csv::find_header(start).map_or(Format::Unknown, |(at, delimiter)| Format::RocprofCsv {
            header_at: at as u64,
            delimiter,
        }),
    }
}

pub struct Counted(pub File, pub Progress);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|len| self.1.advance(*len as u64))
    }
}

/// Also without a byte order mark.
fn decompressed(path: &Path, progress: Progress) -> io::Result<Box<dyn BufRead>> {
    const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
    const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
    let mut content: Box<dyn BufRead> =
        Box::new(BufReader::with_capacity(BUFFER_LEN, Counted(File::open(path)?, progress)));
    if content.fill_buf()?.starts_with(GZIP_MAGIC) {
        content = Box::new(BufReader::with_capacity(BUFFER_LEN, MultiGzDecoder::new(content)));
    }
    if content.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        content.consume(BYTE_ORDER_MARK.len());
    }
    Ok(content)
}
