//! Writes an archive's members into a folder. Only plain files are made, and only below that
//! folder. Each member's size is checked against the limits before any of it is written.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Component, Path};

use lanescope_model::Progress;
use serde::{Deserialize, Serialize};

use super::{Kind, MAX_MEMBERS, Problem, max_unpacked_bytes};
use crate::files;

#[derive(Default, Serialize, Deserialize)]
pub struct Skipped {
    /// The archive, or one of its members, could not be read to its end.
    pub is_damaged: bool,
    pub members: u64,
}

struct Extraction<'a> {
    folder: &'a Path,
    max_bytes: u64,
    /// Half of the free space, so that other programs keep some.
    room_bytes: u64,
    bytes: u64,
    members: usize,
    skipped: Skipped,
}

pub fn all(
    archive: &Path,
    kind: Kind,
    folder: &Path,
    progress: &Progress,
) -> Result<Skipped, Problem> {
    let disk = rustix::fs::statvfs(folder).map_err(io::Error::from)?;
    let mut extraction = Extraction {
        folder,
        max_bytes: max_unpacked_bytes(archive.metadata()?.len()),
        room_bytes: disk.f_bavail.saturating_mul(disk.f_frsize) / 2,
        bytes: 0,
        members: 0,
        skipped: Skipped::default(),
    };
    match kind {
        Kind::Zip => extraction.zip(archive, progress)?,
        Kind::Tar => extraction.tar(archive, progress)?,
    }
    Ok(extraction.skipped)
}

impl Extraction<'_> {
    fn zip(&mut self, archive: &Path, progress: &Progress) -> Result<(), Problem> {
        let mut archive = zip::ZipArchive::new(BufReader::new(File::open(archive)?))?;
        for index in 0..archive.len() {
            let member = archive.by_index(index)?;
            let size = member.size();
            let packed_size = member.compressed_size();
            self.admit(size)?;
            match member.enclosed_name() {
                _ if member.is_dir() => {}
                // One byte more than the stated size reaches the end, where the checksum is tested.
                Some(path) if member.is_file() => self.write(&path, member.take(size + 1), size)?,
                _ => self.skipped.members += 1,
            }
            progress.advance(packed_size);
        }
        Ok(())
    }

    fn tar(&mut self, archive: &Path, progress: &Progress) -> Result<(), Problem> {
        // This limit also covers the long names, which the library reads by itself.
        let mut archive =
            tar::Archive::new(files::decompressed(archive, progress.clone())?.take(self.max_bytes));
        for member in archive.entries()? {
            let Ok(member) = member else {
                self.skipped.is_damaged = true;
                break;
            };
            let size = member.size();
            let kind = member.header().entry_type();
            self.admit(size)?;
            match member.path().map(|path| path.into_owned()) {
                _ if kind.is_dir() || kind.is_pax_global_extensions() => {}
                Ok(path) if kind.is_file() || kind.is_gnu_sparse() => {
                    self.write(&path, member, size)?
                }
                _ => self.skipped.members += 1,
            }
        }
        // A whole archive ends with blocks of zeros, after which gzip and zstd test their
        // checksums.
        let mut rest = archive.into_inner();
        self.skipped.is_damaged |= !io::copy(&mut rest, &mut io::sink()).is_ok_and(|len| len > 0);
        if rest.limit() == 0 {
            Err(Problem::TooLarge)
        } else {
            Ok(())
        }
    }

    fn admit(&mut self, size: u64) -> Result<(), Problem> {
        self.members += 1;
        self.bytes = self.bytes.saturating_add(size);
        match self.bytes {
            _ if self.members > MAX_MEMBERS => Err(Problem::TooManyMembers),
            bytes if bytes > self.max_bytes => Err(Problem::TooLarge),
            bytes if bytes > self.room_bytes => Err(Problem::NoRoom),
            _ => Ok(()),
        }
    }

    /// A member that is cut keeps what it has.
    fn write(&mut self, name: &Path, content: impl Read, size: u64) -> Result<(), Problem> {
        let Some(mut file) = self.create(name)? else {
            self.skipped.members += 1;
            return Ok(());
        };
        let mut content = BufReader::with_capacity(1 << 16, content);
        let mut written = 0;
        let is_whole = loop {
            let len = match content.fill_buf() {
                Ok([]) => break written == size,
                Ok(bytes) => file.write(bytes)?,
                Err(_) => break false,
            };
            content.consume(len);
            written += len as u64;
        };
        self.skipped.is_damaged |= !is_whole;
        Ok(())
    }

    /// Returns `None` if the name cannot be used. Of two members with one name the later wins, as
    /// with `tar -x`.
    fn create(&self, name: &Path) -> io::Result<Option<File>> {
        use io::ErrorKind::{
            AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory,
        };
        if name.components().any(|part| part == Component::ParentDir) {
            return Ok(None);
        }
        let mut path = self.folder.to_owned();
        path.extend(
            name.components()
                .filter(|part| matches!(part, Component::Normal(_))),
        );
        match path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| File::create(&path))
        {
            Err(cause)
                if matches!(
                    cause.kind(),
                    AlreadyExists | InvalidFilename | InvalidInput | IsADirectory | NotADirectory
                ) =>
            {
                Ok(None)
            }
            created => created.map(Some),
        }
    }
}
