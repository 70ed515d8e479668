//! The libraries, headers and Python packages that stand in for other tools'.

use std::path::Path;
use std::{fs, io};

const HEADER: &[u8] = include_bytes!("../../compat/roctx/roctx.h");
const USER_HEADER: &[u8] = include_bytes!("../../compat/rocprof-sys/user.h");
pub const USER_LIBRARY: &str = "lib/librocprof-sys-user.so.1";

macro_rules! python_file {
    ($path:literal) => {
        (
            concat!("python/", $path),
            include_bytes!(concat!("../../compat/python/", $path)),
        )
    };
}

const FILES: &[(&str, &[u8])] = &[
    (
        "lib/librocprofiler-sdk-roctx.so.1",
        include_bytes!(concat!(env!("OUT_DIR"), "/librocprofiler-sdk-roctx.so.1")),
    ),
    (
        "lib/libroctx64.so.4",
        include_bytes!(concat!(env!("OUT_DIR"), "/libroctx64.so.4")),
    ),
    ("include/rocprofiler-sdk-roctx/roctx.h", HEADER),
    ("include/roctracer/roctx.h", HEADER),
    (
        USER_LIBRARY,
        include_bytes!(concat!(env!("OUT_DIR"), "/librocprof-sys-user.so.1")),
    ),
    ("include/rocprofiler-systems/user.h", USER_HEADER),
    ("include/rocprofiler-systems/types.h", USER_HEADER),
    ("include/rocprofiler-systems/categories.h", USER_HEADER),
    (
        "include/rocprofiler-systems/causal.h",
        include_bytes!("../../compat/rocprof-sys/causal.h"),
    ),
    python_file!("rocprofsys/__init__.py"),
    python_file!("rocprofsys/__main__.py"),
    python_file!("rocprofsys/_agent.py"),
    python_file!("rocprofsys/_script.py"),
    python_file!("rocprofsys/config.py"),
    python_file!("rocprofsys/gpu.py"),
    python_file!("rocprofsys/profiler.py"),
    python_file!("rocprofsys/runners.py"),
    python_file!("rocprofsys/user.py"),
    python_file!("rocprofsys/validators.py"),
    python_file!("roctx/__init__.py"),
    python_file!("roctx/context_decorators.py"),
    python_file!("roctx/libpyroctx.py"),
    python_file!("scorep/__init__.py"),
    python_file!("scorep/__main__.py"),
    python_file!("scorep/_measurement.py"),
    python_file!("scorep/_script.py"),
    python_file!("scorep/helper.py"),
    python_file!("scorep/instrumenter.py"),
    python_file!("scorep/scorep_bindings.py"),
    python_file!("scorep/subsystem.py"),
    python_file!("scorep/user.py"),
    python_file!("scorep_bindings.py"),
];

/// Each subfolder, and the variables that search it.
pub const SEARCH_PATHS: [(&str, &[&str]); 3] = [
    ("python", &["PYTHONPATH"]),
    ("lib", &["LD_LIBRARY_PATH", "LIBRARY_PATH"]),
    ("include", &["CPATH"]),
];

/// Says that the files beside it are ours to replace.
const STAMP: &str = ".lanescope-compat";

/// Each file appears by rename, since a running program may have the old one mapped.
pub fn write(folder: &Path) -> io::Result<()> {
    let links = FILES.iter().filter_map(|(name, _)| {
        Some((
            name.split_inclusive(".so").next().filter(|it| it != name)?,
            *name,
        ))
    });
    let mut names = FILES
        .iter()
        .map(|(name, _)| *name)
        .chain(links.clone().map(|(link, _)| link));
    if !folder.join(STAMP).exists()
        && let Some(taken) = names.find(|name| folder.join(name).symlink_metadata().is_ok())
    {
        return Err(io::Error::other(format!(
            "{taken} exists, and is not a stand-in"
        )));
    }
    fs::create_dir_all(folder)?;
    fs::write(folder.join(STAMP), "")?;
    for (name, bytes) in FILES {
        let path = folder.join(name);
        let draft = path.with_added_extension(std::process::id().to_string());
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&draft, bytes)?;
        fs::rename(draft, path)?;
    }
    for (link, target) in links {
        match std::os::unix::fs::symlink(target.trim_start_matches("lib/"), folder.join(link)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
