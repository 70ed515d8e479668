//! `lanescope compat`, and the stand-ins for other tools' command lines. Each is a link to this binary.

mod files;
mod placeholders;
mod rocprof_sys;
mod rocprofv3;
mod scorep;
mod scratch_run;
mod unknown_option;
mod ze_tracer;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, anyhow, bail};
use lanescope_model::text;

/// Runs a command line, and returns its exit status.
pub type Main = fn() -> Result<u8>;

/// Each with the path of its link.
const STAND_INS: [(&str, Main); 9] = [
    ("bin/rocprof-sys-avail", rocprof_sys::avail::run),
    ("bin/rocprof-sys-causal", rocprof_sys::causal::run),
    ("bin/rocprof-sys-instrument", rocprof_sys::instrument::run),
    ("bin/rocprof-sys-python", rocprof_sys::python::run),
    ("bin/rocprof-sys-run", rocprof_sys::launchers::run),
    ("bin/rocprof-sys-sample", rocprof_sys::launchers::sample),
    ("bin/rocprofv3", rocprofv3::run),
    ("bin/ze_tracer", ze_tracer::run),
    ("libexec/scorep", scorep::run),
];

/// Write stand-ins for other tools, and print the lines that put them on the search paths
#[derive(clap::Args)]
#[command(
    after_help = "Example: eval \"$(lanescope compat ~/lanescope-compat)\"; ze_tracer -h -d ./app"
)]
pub struct Arguments {
    /// The folder for them
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

/// The stand-in that this process was started as, if any.
pub fn called_as() -> Option<Main> {
    let program = PathBuf::from(env::args_os().next()?);
    STAND_INS
        .iter()
        .find(|(name, _)| program.file_name() == Path::new(name).file_name())
        .map(|(_, main)| *main)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let cannot = |cause| {
        anyhow!(
            "cannot write to {}: {cause}\n  fix: choose another folder",
            arguments.folder.display()
        )
    };
    let (bin, binary) = (
        std::path::absolute(arguments.folder.join("bin")).map_err(cannot)?,
        env::current_exe()?,
    );
    if bin.as_os_str().as_bytes().contains(&b':') {
        bail!(
            "{} cannot stand in PATH, as it has a colon\n  fix: choose another folder",
            bin.display()
        );
    }
    for (name, _) in STAND_INS {
        let link = arguments.folder.join(name);
        link.parent()
            .map(fs::create_dir_all)
            .transpose()
            .map_err(cannot)?;
        if is_ours(&link, &binary) {
            fs::remove_file(&link).map_err(cannot)?;
        } else if link.symlink_metadata().is_ok() {
            bail!(
                "{} exists, and is not a stand-in\n  fix: choose another folder, or remove it",
                link.display()
            );
        }
        std::os::unix::fs::symlink(&binary, link).map_err(cannot)?;
    }
    files::write(&arguments.folder).map_err(cannot)?;
    let quoted = |folder: &Path| text::command_line([folder.as_os_str().as_bytes()]);
    println!("export PATH={}:\"$PATH\"", quoted(&bin));
    for (subfolder, variables) in files::SEARCH_PATHS {
        for name in variables {
            // An empty entry would stand for the working folder.
            println!(
                "export {name}={}\"${{{name}:+:${name}}}\"",
                quoted(&bin.with_file_name(subfolder))
            );
        }
    }
    Ok(())
}

fn is_ours(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.ends_with("lanescope") || target == binary)
}
