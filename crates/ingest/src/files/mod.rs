//! Opens a trace's files and tells their formats. The first bytes decide, since names are often
//! wrong.

mod duplicates;
pub mod folder;
pub mod foreign;
pub mod subfolders;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lanescope_model::{Progress, text};
use memchr::memmem;
use tempfile::NamedTempFile;

use self::foreign::Foreign;
use crate::formats::Format;
use crate::{Error, Result, archive};

const BUFFER_LEN: usize = 1 << 16;
pub const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
const SNIFFED_LEN: u64 = 8 << 10;

/// A file that may be a trace, with what its first bytes say of it.
pub struct Input {
    pub path: PathBuf,
    /// What messages call the file.
    pub name: String,
    pub len: u64,
    pub format: Format,
    /// What the file seems to be, should it turn out to be no trace that we read.
    pub foreign: Option<&'static Foreign>,
    /// Whether the start of the file suggests a trace. Folders hold much JSON that is none.
    pub looks_like_trace: bool,
    pub progress: Progress,
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Unreadable {
        path: path.into(),
        cause,
    }
}

fn file_name(path: &Path) -> String {
    text::from_bytes(path.file_name().unwrap_or_default().as_encoded_bytes())
}

/// Returns the name that a file has once it is decompressed.
pub fn plain_name(name: &str) -> &str {
    [".gz", ".zst", ".zstd"]
        .iter()
        .find_map(|ending| name.strip_suffix(ending))
        .unwrap_or(name)
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        // A pipe would lose the bytes that tell its format, and might never end.
        if !path.metadata().map_err(unreadable(path))?.is_file() {
            return Err(foreign::PIPE.refuse(path));
        }
        let start = start_of(path).map_err(unreadable(path))?;
        let name = file_name(path);
        let format = Format::of(&start);
        let foreign = foreign::identify(plain_name(&name), &start);
        let has_key = |key: &str| memmem::find(&start, key.as_bytes()).is_some();
        let looks_like_trace = match format {
            Format::Chrome => [r#""traceEvents""#, r#""ph""#, r#""deviceProperties""#]
                .into_iter()
                .any(has_key),
            Format::Sqlite => foreign.is_none_or(|foreign| !foreign.is_profile),
            _ => format != Format::Unknown,
        };
        Ok(Self {
            path: path.into(),
            name,
            len: crate::size_on_disk(path),
            format,
            foreign,
            looks_like_trace,
            progress: Progress::default(),
        })
    }

    /// Returns the file's bytes, from where the format's own text begins. Text comes as UTF-8 with
    /// no byte order mark.
    pub fn content(&self) -> Result<Box<dyn BufRead>> {
        let mut content =
            decoded(&self.path, self.progress.clone()).map_err(unreadable(&self.path))?;
        if let Format::RocprofCsv { header_at, .. } = self.format {
            io::copy(&mut content.by_ref().take(header_at), &mut io::sink())
                .map_err(unreadable(&self.path))?;
        }
        Ok(content)
    }

    /// Returns the content as a plain file, for SQLite, which must seek.
    pub fn unpacked(&self) -> Result<Unpacked<'_>> {
        let mut start = [0; SQLITE_MAGIC.len()];
        File::open(&self.path)
            .and_then(|mut file| file.read_exact(&mut start))
            .map_err(unreadable(&self.path))?;
        if start == SQLITE_MAGIC {
            return Ok(Unpacked::Itself(&self.path));
        }
        let mut content = self.content()?.take(archive::max_unpacked_bytes(self.len));
        let mut copy = NamedTempFile::new().map_err(Error::Spill)?;
        // If it is cut, SQLite will say so.
        while let Ok(bytes @ [_, ..]) = content.fill_buf() {
            let len = copy.write(bytes).map_err(Error::Spill)?;
            content.consume(len);
        }
        if content.limit() == 0 {
            return Err(Error::Archive {
                path: self.path.clone(),
                problem: archive::Problem::TooLarge,
            });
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

/// Returns the first few kilobytes of the file's content, or as many as come before any damage.
pub fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    let _ = decoded(path, Progress::default())?
        .take(SNIFFED_LEN)
        .read_to_end(&mut start);
    Ok(start)
}

/// A file that adds the bytes that are read from it to the progress.
pub struct Counted(pub File, pub Progress);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .inspect(|len| self.1.advance(*len as u64))
    }
}

pub fn decompressed(path: &Path, progress: Progress) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(BUFFER_LEN, Counted(File::open(path)?, progress));
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        // pzstd begins with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(file)?)
        }
        _ => Box::new(file),
    })
}

/// Decompresses the file, and converts text with a byte order mark to UTF-8. Content with no such
/// mark, and so every binary format, passes unchanged.
fn decoded(path: &Path, progress: Progress) -> io::Result<Box<dyn BufRead>> {
    let content = decompressed(path, progress)?;
    let content = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(content);
    Ok(Box::new(BufReader::with_capacity(BUFFER_LEN, content)))
}
