//! The small file that stands for an archive, and where the archive's other files lie.

use std::path::{Path, PathBuf};

use crate::field::{Field, Fixed};

const START: &[u8] = b"\x03\x42OTF2\0";
const BIG_ENDIAN_START: &[u8] = b"\x03\x23OTF2\0";
/// The version of the anchor, that of the records, and the three numbers of the first libotf2 that
/// had all of those records.
const VERSIONS: [u8; 5] = [3, 2, 3, 0, 0];
const PLAIN_FILES: u8 = 1;
const UNCOMPRESSED: u8 = 1;
/// The largest chunk that libotf2 allows.
const MAX_CHUNK_LEN: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Anchor {
    pub event_chunk_len: usize,
    pub definition_chunk_len: usize,
    pub locations: u64,
    pub definitions: u64,
    pub machine: String,
    pub creator: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadAnchor {
    Damaged,
    BigEndian,
    Compressed,
    Sion,
}

impl Anchor {
    pub fn is_start(bytes: &[u8]) -> bool {
        bytes.starts_with(START) || bytes.starts_with(BIG_ENDIAN_START)
    }

    /// Encodes the anchor. `identifier` tells this archive from others.
    pub fn to_bytes(&self, identifier: u64) -> Vec<u8> {
        let description = [0];
        let properties = [0; 4];
        let snapshots_and_thumbnails = [0; 8];
        let end = [2, 1, 0];
        let mut out = [START, &VERSIONS].concat();
        (
            Fixed(self.event_chunk_len as u64),
            Fixed(self.definition_chunk_len as u64),
        )
            .put(&mut out);
        out.extend([PLAIN_FILES, UNCOMPRESSED]);
        (Fixed(self.locations), Fixed(self.definitions)).put(&mut out);
        self.machine.put(&mut out);
        self.creator.put(&mut out);
        out.extend(description.into_iter().chain(properties));
        Fixed(identifier).put(&mut out);
        out.extend(snapshots_and_thumbnails.into_iter().chain(end));
        out
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BadAnchor> {
        if bytes.starts_with(BIG_ENDIAN_START) {
            return Err(BadAnchor::BigEndian);
        }
        match Self::take(bytes).ok_or(BadAnchor::Damaged)? {
            (anchor, (PLAIN_FILES, UNCOMPRESSED)) => Ok(anchor),
            (_, (PLAIN_FILES, _)) => Err(BadAnchor::Compressed),
            _ => Err(BadAnchor::Sion),
        }
    }

    /// Decodes the anchor, and the codes of its substrate and its compression.
    fn take(bytes: &[u8]) -> Option<(Self, (u8, u8))> {
        let bytes = &mut bytes.strip_prefix(START)?.get(VERSIONS.len()..)?;
        let mut chunk_len = || {
            Fixed::take(bytes)
                .filter(|len| (1..=MAX_CHUNK_LEN).contains(&len.0))
                .map(|len| len.0 as usize)
        };
        let event_chunk_len = chunk_len()?;
        let definition_chunk_len = chunk_len()?;
        let storage = Field::take(bytes)?;
        let (Fixed(locations), Fixed(definitions)) = Field::take(bytes)?;
        let (machine, creator) = Field::take(bytes).unwrap_or_default();
        Some((
            Self {
                event_chunk_len,
                definition_chunk_len,
                locations,
                definitions,
                machine,
                creator,
            },
            storage,
        ))
    }
}

pub struct Paths {
    pub anchor: PathBuf,
    pub definitions: PathBuf,
    /// The folder that holds the locations' files.
    pub folder: PathBuf,
}

impl Paths {
    pub const EXTENSION: &str = "otf2";

    pub fn of(anchor: &Path) -> Self {
        Self {
            anchor: anchor.into(),
            definitions: anchor.with_extension("def"),
            folder: anchor.with_extension(""),
        }
    }

    pub fn is_anchor(path: &Path) -> bool {
        path.extension()
            .is_some_and(|extension| extension == Self::EXTENSION)
    }

    pub fn events(&self, location: u64) -> PathBuf {
        self.folder.join(format!("{location}.evt"))
    }

    pub fn local_definitions(&self, location: u64) -> PathBuf {
        self.folder.join(format!("{location}.def"))
    }

    /// Returns the location that a file of the [`Self::folder`] belongs to.
    pub fn location_of(file_name: &str) -> Option<u64> {
        let (number, extension) = file_name.split_once('.')?;
        number
            .parse()
            .ok()
            .filter(|_| matches!(extension, "evt" | "def" | "snap"))
    }
}
