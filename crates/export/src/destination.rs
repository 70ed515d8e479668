//! Outputs appear by rename, so a failed export leaves no half file and destroys no old one.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// The target behind any symbolic link, and the folder that holds it.
fn resolve(path: &Path) -> (PathBuf, PathBuf) {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let parent =
        target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).into();
    (target, parent)
}

/// The umask then applies, as for any new file.
fn draft(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".lanescope-export-").permissions(Permissions::from_mode(mode));
    builder
}

pub fn file(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let fill = |file: &File| -> Result<()> {
        let mut out = BufWriter::with_capacity(1 << 20, file);
        write(&mut out)?;
        Ok(out.flush()?)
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
            fill(draft.as_file())?;
            draft.persist(target)?;
            Ok(())
        }
    }
}

/// An old folder is replaced only if it holds nothing but files of these `names`.
pub fn folder(path: &Path, names: &[String], write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (target, parent) = resolve(path);
    if path == Path::new("-") || target.exists() && !target.is_dir() {
        bail!("it is not a folder, and this format is a folder of tables");
    }
    if target.exists() {
        for entry in fs::read_dir(&target)? {
            let name = entry?.file_name();
            if !names.iter().any(|ours| name == **ours) {
                bail!("it holds {}, which is not part of an earlier export", name.display());
            }
        }
    }
    let draft = draft(0o777).tempdir_in(parent)?;
    write(draft.path())?;
    if target.exists() {
        names.iter().try_for_each(|name| fs::rename(draft.path().join(name), target.join(name)))?;
    } else {
        fs::rename(draft.path(), &target)?;
    }
    Ok(())
}
