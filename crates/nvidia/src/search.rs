//! Finds CUPTI.
//!
//! Two copies in one process clash, so the one that the program would load comes first: the copy
//! that was installed with its CUDA runtime.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Problem;
use crate::driver::Driver;

pub const INSTALL: &str = "pip install nvidia-cuda-cupti (nvidia-cuda-cupti-cu12 for CUDA 12), \
                           or set LANESCOPE_CUPTI to the path of libcupti.so";
pub const OTHER_CUPTI_FIX: &str = "use a CUPTI that supports this GPU and is no newer than the driver; LANESCOPE_CUPTI \
 chooses one, unless the program loads its own";
const OVERRIDE: &str = "LANESCOPE_CUPTI";
const KNOWN_MAJORS: [u32; 2] = [13, 12];

/// Returns the first copy that `open` can load, for a program that was started by this path and has
/// these libraries.
pub fn find_cupti<T>(
    program: &Path,
    loaded: &[PathBuf],
    driver: Option<&Driver>,
    open: impl Fn(&Path) -> Option<T>,
) -> Result<T, Problem> {
    if let Some(path) = std::env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        let cause = || format!("{OVERRIDE} is {}, which cannot be loaded", path.display());
        return open(Path::new(&path)).ok_or_else(|| Problem::new(cause(), INSTALL));
    }
    let near = folders_near(loaded, program);
    let far = toolkit_folders();
    let found = majors(loaded, driver).into_iter().find_map(|major| {
        let name = format!("libcupti.so.{major}");
        let within =
            |folders: &[PathBuf]| folders.iter().find_map(|folder| open(&folder.join(&name)));
        within(&near)
            .or_else(|| open(Path::new(&name)))
            .or_else(|| within(&far))
    });
    found.ok_or_else(|| Problem::new("CUPTI was not found", INSTALL))
}

/// Returns the major versions to try: the loaded runtime's first, and none that is newer than the
/// driver.
fn majors(loaded: &[PathBuf], driver: Option<&Driver>) -> Vec<u32> {
    let newest = driver.and_then(Driver::major_version).unwrap_or(u32::MAX);
    let mut majors: Vec<_> = KNOWN_MAJORS
        .into_iter()
        .filter(|major| *major <= newest)
        .collect();
    majors.sort_by_key(|major| {
        !loaded
            .iter()
            .any(|path| has_name(path, &format!("libcudart.so.{major}")))
    });
    majors
}

/// Returns the folders beside the CUDA runtime, and those in the Python environment.
fn folders_near(loaded: &[PathBuf], program: &Path) -> Vec<PathBuf> {
    let runtimes = loaded
        .iter()
        .filter(|path| has_name(path, "libcudart"))
        .filter_map(|path| path.parent());
    let beside = [
        "",
        "../../cuda_cupti/lib",
        "../extras/CUPTI/lib64",
        "../../../extras/CUPTI/lib64",
    ];
    let mut folders: Vec<_> = runtimes
        .flat_map(|folder| beside.map(|path| folder.join(path)))
        .collect();

    let is_packages =
        |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let mut packages: Vec<_> = loaded
        .iter()
        .filter_map(|path| path.ancestors().find(is_packages))
        .map(PathBuf::from)
        .collect();
    let environment_libraries = program.ancestors().nth(2).map(|prefix| prefix.join("lib"));
    packages.extend(
        environment_libraries
            .iter()
            .flat_map(|lib| children(lib, "python"))
            .map(|lib| lib.join("site-packages")),
    );
    packages.dedup();
    folders.extend(packages.iter().flat_map(|folder| {
        ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"].map(|path| folder.join(path))
    }));
    folders
}

fn toolkit_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from);
    let roots = named
        .chain(children(Path::new("/usr/local"), "cuda"))
        .chain([PathBuf::from("/opt/cuda")]);
    roots
        .flat_map(|root| ["lib64", "lib", "extras/CUPTI/lib64"].map(|path| root.join(path)))
        .collect()
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| has_name(path, prefix))
        .collect();
    paths.sort();
    paths
}

fn has_name(path: &Path, prefix: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}
