//! Outputs appear by rename, so a failed export leaves no half file and destroys no old one.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use lanescope_otf2::{FILE_START, Paths};

/// Returns the target behind any symbolic link, and the folder that holds it.
fn resolve(path: &Path) -> (PathBuf, PathBuf) {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let parent = target
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
        .into();
    (target, parent)
}

/// Prepares a draft with this mode, to which the umask applies as it does to any new file.
fn draft(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".lanescope-export-")
        .permissions(Permissions::from_mode(mode));
    builder
}

/// Writes one file. The path `-` stands for stdout.
pub fn file<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let fill = |file: &File| -> Result<T> {
        let mut out = BufWriter::with_capacity(1 << 20, file);
        let outcome = write(&mut out)?;
        out.flush()?;
        Ok(outcome)
    };
    if [Path::new("-"), Path::new("/dev/stdout")].contains(&path) {
        return fill(&File::from(std::io::stdout().as_fd().try_clone_to_owned()?));
    }
    match fs::metadata(path) {
        Ok(old) if old.is_dir() => bail!("it is a folder, and this format is one file"),
        // A pipe or a device cannot be renamed over.
        Ok(old) if !old.is_file() => fill(&File::options().write(true).open(path)?),
        _ => {
            let (target, parent) = resolve(path);
            let draft = draft(0o666).tempfile_in(parent)?;
            let outcome = fill(draft.as_file())?;
            draft.persist(target)?;
            Ok(outcome)
        }
    }
}

/// Writes one file through a writer that opens the path by itself.
pub fn named_file(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if path == Path::new("-")
        || path == Path::new("/dev/stdout")
        || fs::metadata(path).is_ok_and(|old| !old.is_file())
    {
        let mut whole = tempfile::NamedTempFile::new()?;
        write(whole.path())?;
        return file(path, |out| Ok(std::io::copy(&mut whole, out).map(drop)?));
    }
    let (target, parent) = resolve(path);
    let draft = draft(0o666).tempfile_in(parent)?;
    write(draft.path())?;
    draft.persist(target)?;
    Ok(())
}

fn names_in(folder: &Path) -> Result<BTreeSet<OsString>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect()
}

/// Writes a folder. An old one is replaced only if `is_ours` accepts the name of each of its files.
pub fn folder(
    path: &Path,
    is_ours: impl Fn(&str) -> bool,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let (target, parent) = resolve(path);
    if path == Path::new("-") || target.exists() && !target.is_dir() {
        bail!("it is not a folder, and this format is a folder of tables");
    }
    let old = if target.exists() {
        names_in(&target)?
    } else {
        BTreeSet::new()
    };
    if let Some(name) = old
        .iter()
        .find(|name| !name.to_str().is_some_and(&is_ours) || !is_file_or_table(&target.join(name)))
    {
        bail!(
            "it holds {}, which is not part of an earlier export",
            name.display()
        );
    }
    let draft = draft(0o777).tempdir_in(parent)?;
    write(draft.path())?;
    if !target.exists() {
        return Ok(fs::rename(draft.path(), &target)?);
    }
    let new = names_in(draft.path())?;
    // The old ones go with the draft, unless they must be put back.
    let replaced = tempfile::tempdir_in(draft.path())?;
    let move_all = |names: &BTreeSet<OsString>, from: &Path, to: &Path| {
        names
            .iter()
            .map(|name| fs::rename(from.join(name), to.join(name)))
            .fold(Ok(()), std::io::Result::and)
    };
    let moved = move_all(&old, &target, replaced.path()).and_then(|()| {
        move_all(&new, draft.path(), &target)
            .inspect_err(|_| _ = move_all(&new, &target, draft.path()))
    });
    Ok(moved.inspect_err(|_| _ = move_all(&old, replaced.path(), &target))?)
}

/// A folder must hold nothing but the [partitions](crate::tables::partitions) of a table.
fn is_file_or_table(path: &Path) -> bool {
    let is_ours = |name: &OsString| {
        name.to_str()
            .is_some_and(crate::tables::partitions::is_own_name)
            && is_file_or_table(&path.join(name))
    };
    !path.is_dir() || names_in(path).is_ok_and(|names| names.iter().all(is_ours))
}

/// Writes an output that may lie among other files. If that fails, a folder that was made for it is
/// removed again.
pub fn shared_folder<T>(path: &Path, write: impl FnOnce() -> Result<T>) -> Result<T> {
    if path == Path::new("-") || path.exists() && !path.is_dir() {
        bail!("it is not a folder, and this format is a folder of files");
    }
    if path.exists() {
        return write();
    }
    fs::create_dir(path)?;
    write().inspect_err(|_| drop(fs::remove_dir(path)))
}

/// Writes an OTF2 archive's two files and its folder. They replace only those of an earlier
/// archive.
pub fn archive(anchor: &Path, write: impl FnOnce(Paths) -> Result<()>) -> Result<()> {
    ensure!(
        Paths::is_anchor(anchor),
        "the name of an archive must end in .{}",
        Paths::EXTENSION
    );
    let (anchor, parent) = resolve(anchor);
    let target = Paths::of(&anchor);
    if let Some(foreign) = foreign_file(&target)? {
        bail!(
            "{} is in the way, and is not part of an earlier archive",
            foreign.display()
        );
    }
    let draft = draft(0o777).tempdir_in(parent)?;
    let new = || Paths::of(&draft.path().join("new.otf2"));
    write(new())?;
    if target.folder.exists() {
        fs::rename(&target.folder, draft.path().join("old"))?;
    }
    fs::rename(new().folder, target.folder)?;
    fs::rename(new().definitions, target.definitions)?;
    Ok(fs::rename(new().anchor, target.anchor)?)
}

fn foreign_file(paths: &Paths) -> Result<Option<PathBuf>> {
    for path in [&paths.anchor, &paths.definitions]
        .into_iter()
        .filter(|path| path.exists())
    {
        let mut start = Vec::new();
        if path.is_file() {
            File::open(path)?
                .take(FILE_START.len() as u64)
                .read_to_end(&mut start)?;
        }
        // An empty one only holds the name.
        if !path.is_file() || !FILE_START.starts_with(&start) {
            return Ok(Some(path.clone()));
        }
    }
    if !paths.folder.is_dir() {
        return Ok(paths.folder.exists().then(|| paths.folder.clone()));
    }
    let mut names = names_in(&paths.folder)?.into_iter();
    Ok(names
        .find(|name| name.to_str().and_then(Paths::location_of).is_none())
        .map(|name| paths.folder.join(name)))
}
