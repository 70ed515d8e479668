//! Unpacks a zip or tar archive into the user's cache, where the run or the traces in it are read
//! as in any folder.
//!
//! An unpacked archive stays for the next command. Its readers hold a shared lock on it, and
//! whoever unpacks another removes all that are not locked, so the cache holds little more than
//! what is in use.

mod extract;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use lanescope_model::{Loss, LossCode, Losses, Progress, shared_hash};

use self::extract::Skipped;
use crate::files::{self, folder, foreign, subfolders};
use crate::{COPY_AGAIN, Error, Result};

/// An archive may unpack to this size, or to [`MAX_GROWTH`] times its own if that is more.
const ALWAYS_ALLOWED_BYTES: u64 = 256 << 20;
const MAX_GROWTH: u64 = 200;
const MAX_MEMBERS: usize = 200_000;

/// The folder with the members, within an archive's folder in the cache.
const MEMBERS: &str = "members";
/// The file beside it that lists what was skipped. It is written last, and so shows that the
/// unpacking finished.
const SKIPPED: &str = "skipped.json";

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(
        "it unpacks to more than the limit of {} MiB, or {MAX_GROWTH} times its size if that is more\n  \
         fix: if you trust it, unpack it yourself and give the result",
        ALWAYS_ALLOWED_BYTES >> 20
    )]
    TooLarge,
    #[error(
        "it has more than the limit of {MAX_MEMBERS} members\n  \
         fix: if you trust it, unpack it yourself and give the result"
    )]
    TooManyMembers,
    #[error(
        "it would take over half of the free space in the cache\n  \
         fix: set XDG_CACHE_HOME to a folder with room, or unpack it yourself and give the result"
    )]
    NoRoom,
    #[error(
        "the zip archive is cut, damaged or encrypted: {0}\n  fix: copy it again, or unpack it yourself"
    )]
    Zip(#[from] zip::result::ZipError),
    #[error("cannot write to the cache: {0}\n  fix: set XDG_CACHE_HOME to a folder with room")]
    Cache(#[from] io::Error),
}

#[derive(Clone, Copy)]
pub enum Kind {
    Zip,
    Tar,
}

impl Kind {
    /// `start` is the first bytes of a file, after any decompression.
    pub fn of(start: &[u8]) -> Option<Self> {
        const TAR_MAGIC_AT: usize = 257;
        if start.starts_with(b"PK\x03\x04") {
            return Some(Self::Zip);
        }
        let magic = start.get(TAR_MAGIC_AT..)?;
        (magic.starts_with(b"ustar\0") || magic.starts_with(b"ustar  \0")).then_some(Self::Tar)
    }
}

pub(crate) fn max_unpacked_bytes(packed_bytes: u64) -> u64 {
    packed_bytes
        .saturating_mul(MAX_GROWTH)
        .max(ALWAYS_ALLOWED_BYTES)
}

pub struct Archive {
    path: PathBuf,
    kind: Kind,
}

/// An archive's members in the cache. They may be removed once this is dropped.
pub struct Unpacked {
    /// The run, the folder or the one file that the archive holds.
    pub content: PathBuf,
    pub losses: Vec<Loss>,
    archive: PathBuf,
    members: PathBuf,
    _lock: File,
}

impl Archive {
    /// Returns `None` unless the path is that of a zip or tar archive.
    pub fn at(path: &Path) -> Option<Self> {
        let start = files::start_of(Some(path).filter(|path| path.is_file())?).ok()?;
        let kind = Kind::of(&start)?;
        foreign::is_plain_archive(&path.to_string_lossy(), &start).then(|| Self {
            path: path.into(),
            kind,
        })
    }

    /// `cache` is a private folder that holds nothing but unpacked archives.
    pub fn unpack(&self, cache: &Path, progress: &Progress) -> Result<Unpacked> {
        self.try_unpack(cache, progress)
            .map_err(|problem| Error::Archive {
                path: self.path.clone(),
                problem,
            })
    }

    fn try_unpack(
        &self,
        cache: &Path,
        progress: &Progress,
    ) -> std::result::Result<Unpacked, Problem> {
        // Commands take turns here, so that none sees or removes a folder that another is still
        // filling.
        let turn = File::create(cache.join(".lock"))?;
        turn.lock()?;
        let file = self.path.metadata()?;
        let identity = (
            file.dev(),
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
        );
        let home = cache.join(format!("{:016x}", shared_hash(identity)));
        let members = home.join(MEMBERS);

        let earlier = fs::read(home.join(SKIPPED))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        let skipped: Skipped = match earlier {
            Some(skipped) => skipped,
            None => {
                remove_unused(cache)?;
                fs::create_dir_all(&members)?;
                let skipped = extract::all(&self.path, self.kind, &members, progress)
                    .inspect_err(|_| _ = fs::remove_dir_all(&home))?;
                fs::write(
                    home.join(SKIPPED),
                    serde_json::to_vec(&skipped).map_err(io::Error::from)?,
                )?;
                skipped
            }
        };
        let lock = File::open(home.join(SKIPPED))?;
        lock.lock_shared()?;
        Ok(Unpacked {
            content: content_of(&members)?,
            losses: self.losses(&skipped),
            archive: self.path.clone(),
            members,
            _lock: lock,
        })
    }

    fn losses(&self, skipped: &Skipped) -> Vec<Loss> {
        let name = self.path.file_name().unwrap_or_default().display();
        let mut losses = Losses::default();
        let reason = format!("{name} is cut short or damaged; what could be unpacked was read");
        losses.add(
            None,
            LossCode::Damaged,
            &reason,
            skipped.is_damaged.into(),
            COPY_AGAIN,
        );
        let reason = format!(
            "{name}: links, and members whose path leads outside or is taken, were not unpacked"
        );
        losses.add(
            None,
            LossCode::NotRead,
            &reason,
            skipped.members,
            "pack the files themselves, as tar -h does",
        );
        losses.into_rows()
    }
}

impl Unpacked {
    /// Makes the error speak of the archive, since its place in the cache means nothing to the
    /// user.
    pub fn explain(&self, error: Error) -> Error {
        let Error::Unknown(mut refusal) = error else {
            return error;
        };
        let member = refusal
            .path
            .strip_prefix(&self.members)
            .unwrap_or(&refusal.path);
        if !member.as_os_str().is_empty() {
            refusal.what = format!(
                "is an archive, in which {} {}",
                member.display(),
                refusal.what
            );
        }
        let fix = refusal
            .fix
            .replace(&format!("{}/", self.members.display()), "");
        if fix != refusal.fix {
            refusal.fix = format!("unpack it, and {fix}");
        }
        refusal.path = self.archive.clone();
        Error::Unknown(refusal)
    }
}

fn remove_unused(cache: &Path) -> io::Result<()> {
    for home in folder::entries(cache)? {
        if !File::open(home.join(SKIPPED)).is_ok_and(|lock| lock.try_lock().is_err()) {
            // The mark goes first, so that a folder which is only half removed is never taken for
            // whole.
            let _ = fs::remove_file(home.join(SKIPPED));
            let _ = fs::remove_dir_all(home);
        }
    }
    Ok(())
}

/// Archives usually wrap their content in a folder, or in the whole path at which it lay.
fn content_of(members: &Path) -> io::Result<PathBuf> {
    let mut path = members.to_owned();
    while path.is_dir()
        && let [only] = &folder::entries(&path)?[..]
    {
        path = only.clone();
    }
    let folder = if path.is_dir() {
        &path
    } else {
        path.parent().unwrap_or(members)
    };
    Ok(subfolders::only_run(folder).unwrap_or(path))
}
