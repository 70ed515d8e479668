//! The experiment directory. What is in its place is moved aside, and never deleted.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use lanescope_export::{cube, otf2};
use lanescope_format::time::Nanos;
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use super::settings::Settings;
use crate::warn_of_left_out;

/// The directory's name while the program runs, unless a name is configured.
const WORKING_NAME: &str = "scorep-measurement-tmp";

pub struct Experiment<'a> {
    settings: &'a Settings,
    /// The directory is held open, since another run may move it aside meanwhile, and the outputs
    /// then follow it.
    folder: File,
    first_path: PathBuf,
}

/// Gives the date and time as Score-P puts them in a directory's name.
fn stamp() -> String {
    format!(
        "{}_{}",
        jiff::ZonedDateTime::now().strftime("%Y%m%d_%H%M"),
        Nanos::now().0
    )
}

pub fn path(settings: &Settings) -> Result<PathBuf> {
    let path = std::path::absolute(
        settings
            .path("EXPERIMENT_DIRECTORY")
            .unwrap_or(WORKING_NAME.into()),
    )?;
    if !path.parent().is_some_and(Path::is_dir) || path.file_name().is_none() {
        bail!(
            "cannot make {}: its parent is no directory\n  fix: make that first",
            path.display()
        );
    }
    Ok(path.components().collect())
}

impl<'a> Experiment<'a> {
    /// Makes the directory, and moves aside what is in its place. `run` is where the events are
    /// until the outputs are written.
    pub fn create(settings: &'a Settings, path: &Path, run: &Path) -> Result<Self> {
        const FIX: &str = "name another with SCOREP_EXPERIMENT_DIRECTORY";
        let name = path.display();
        let is_named = settings.path("EXPERIMENT_DIRECTORY").is_some();
        let aside = match path.symlink_metadata() {
            Err(_) => None,
            Ok(_) if !path.is_dir() => bail!("{name} exists, and is no directory\n  fix: {FIX}"),
            Ok(_) if !is_named => Some(path.with_file_name(format!("scorep-failed-{}", stamp()))),
            Ok(_) if !settings.is_on("OVERWRITE_EXPERIMENT_DIRECTORY") => {
                bail!(
                    "{name} exists, and SCOREP_OVERWRITE_EXPERIMENT_DIRECTORY is false\n  fix: {FIX}"
                )
            }
            Ok(_) if std::env::current_dir()?.starts_with(path.canonicalize()?) => {
                bail!("{name} holds the working directory, and cannot be moved aside\n  fix: {FIX}")
            }
            Ok(_) => {
                let mut aside = path.as_os_str().to_owned();
                aside.push(format!("-{}", stamp()));
                Some(aside.into())
            }
        };
        let make = || -> io::Result<()> {
            // The filter is read first, since it may lie in the directory that is about to move.
            let filter = settings.path("FILTERING_FILE").map(fs::read).transpose()?;
            aside
                .map(|aside: PathBuf| fs::rename(path, aside))
                .transpose()?;
            fs::create_dir(path)?;
            fs::write(path.join("MANIFEST.md"), manifest(settings, run))?;
            fs::write(
                path.join("scorep.cfg"),
                settings
                    .assignments()
                    .map(|line| line + "\n")
                    .collect::<String>(),
            )?;
            filter.map_or(Ok(()), |filter| {
                fs::write(path.join("scorep.filter"), filter)
            })
        };
        make().map_err(|cause| anyhow!("cannot make {name}: {cause}\n  fix: {FIX}"))?;
        Self::open(settings, path)
    }

    pub fn open(settings: &'a Settings, path: &Path) -> Result<Self> {
        let folder = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self {
            settings,
            folder,
            first_path: path.into(),
        })
    }

    fn present_path(&self) -> PathBuf {
        let link = fs::read_link(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        link.ok()
            .filter(|path| path.is_dir())
            .unwrap_or_else(|| self.first_path.clone())
    }

    /// Writes the trace and the profile. A failure of one does not stop the other.
    pub fn write(&self, trace: &Trace) -> Result<()> {
        let folder = self.present_path();
        let machine = self.settings.text("MACHINE_NAME");
        let archive = (self.settings.is_on("ENABLE_TRACING"))
            .then(|| otf2::write(trace, &folder.join("traces.otf2"), machine.as_deref()));
        let options = cube::Options {
            max_depth: self.settings.max_depth,
            machine,
        };
        let profile = self
            .settings
            .profile_name()
            .map(|name| cube::write(trace, &folder.join(name), &options));
        if let Some(mut left_out) = archive.transpose()? {
            // Score-P's own traces have a collective as its messages, and an open that failed as
            // its region.
            left_out.retain(|rows| !["collectives", "file_ops"].contains(&rows.table));
            warn_of_left_out("the trace", &left_out, "--keep-files keeps them");
        }
        profile.transpose().map(drop)
    }

    /// Gives the directory its final name, and returns that.
    pub fn finish(&self) -> Result<PathBuf> {
        let path = self.present_path();
        if self.settings.path("EXPERIMENT_DIRECTORY").is_some() {
            return Ok(path);
        }
        let done = path.with_file_name(format!("scorep-{}", stamp()));
        fs::rename(path, &done)?;
        Ok(done)
    }
}

fn manifest(settings: &Settings, run: &Path) -> String {
    let traces = settings.is_on("ENABLE_TRACING");
    let files = [
        (
            Some("scorep.cfg".to_owned()),
            "the settings of this measurement",
        ),
        (
            settings
                .path("FILTERING_FILE")
                .map(|_| "scorep.filter".into()),
            "a copy of the filter",
        ),
        (settings.profile_name(), "the call-path profile, in CUBE4"),
        (
            traces.then(|| "traces.otf2".into()),
            "the OTF2 trace; this is the file to open",
        ),
        (
            traces.then(|| "traces.def".into()),
            "its global definitions",
        ),
        (
            traces.then(|| "traces/".into()),
            "the events and definitions of each location",
        ),
    ];
    let list: String = files
        .into_iter()
        .filter_map(|(name, what)| Some(format!("- `{}`: {what}\n", name?)))
        .collect();
    format!(
        "# Experiment directory\n\nlanescope writes these files in Score-P's formats:\n\n{list}\n\
         The profile and the trace are written when the program ends. If the launcher is killed first, the events \
         are kept, and this makes the trace, or with `--format cube` the profile:\n\n    \
         lanescope export {} --format otf2 -o trace\n",
        terminal::shell_word(run)
    )
}
