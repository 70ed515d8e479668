//! Finds CUPTI. Two copies in one process clash, so the one that the program has loaded comes first, then
//! the one that it would load: the copy that was installed with its CUDA runtime.

use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::libraries::{self, Library};

pub const OVERRIDE: &str = "LANESCOPE_CUPTI";
const KNOWN_MAJORS: [u32; 2] = [13, 12];

pub fn find() -> Option<Library> {
    if let Some(library) = libraries::loaded("libcupti") {
        return Some(library);
    }
    if let Some(path) = std::env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        return Library::open(Path::new(&path));
    }
    let loaded = libraries::loaded_paths();
    let (near, far) = (folders_near(&loaded), toolkit_folders());
    majors(&loaded).into_iter().find_map(|major| {
        let name = format!("libcupti.so.{major}");
        let within =
            |folders: &[PathBuf]| folders.iter().find_map(|folder| Library::open(&folder.join(&name)));
        within(&near).or_else(|| Library::open(Path::new(&name))).or_else(|| within(&far))
    })
}

/// The loaded runtime's version first, and none that is newer than the driver.
fn majors(loaded: &[PathBuf]) -> Vec<u32> {
    let mut version = c_int::MAX;
    // SAFETY: the function writes one `int`, and needs no context.
    unsafe {
        let query = libraries::loaded("libcuda.so").and_then(|driver| driver.symbol(c"cuDriverGetVersion"));
        query.map(|query: unsafe extern "C" fn(*mut c_int) -> c_int| query(&mut version));
    }
    let mut majors: Vec<_> =
        KNOWN_MAJORS.into_iter().filter(|major| *major <= version as u32 / 1000).collect();
    majors.sort_by_key(|major| {
        !loaded.iter().any(|path| libraries::has_name(path, &format!("libcudart.so.{major}")))
    });
    majors
}

/// Beside the runtime, and in the Python environment.
fn folders_near(loaded: &[PathBuf]) -> Vec<PathBuf> {
    let runtimes =
        loaded.iter().filter(|path| libraries::has_name(path, "libcudart")).filter_map(|path| path.parent());
    let beside = ["", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];
    let mut folders: Vec<_> = runtimes.flat_map(|folder| beside.map(|path| folder.join(path))).collect();

    let is_packages = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let mut packages: Vec<_> =
        loaded.iter().filter_map(|path| path.ancestors().find(is_packages)).map(PathBuf::from).collect();
    let environment_libraries = started_as().ancestors().nth(2).map(|prefix| prefix.join("lib"));
    packages.extend(
        environment_libraries
            .iter()
            .flat_map(|lib| children(lib, "python"))
            .map(|lib| lib.join("site-packages")),
    );
    packages.dedup();
    folders.extend(
        packages
            .iter()
            .flat_map(|folder| ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"].map(|path| folder.join(path))),
    );
    folders
}

fn toolkit_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from);
    let roots = named.chain(children(Path::new("/usr/local"), "cuda")).chain([PathBuf::from("/opt/cuda")]);
    roots.flat_map(|root| ["lib64", "lib", "extras/CUPTI/lib64"].map(|path| root.join(path))).collect()
}

/// The path that the program was started by. Unlike `/proc/self/exe`, it stays inside a virtual environment.
fn started_as() -> &'static Path {
    // SAFETY: the kernel puts a C string there, which lasts as long as the process.
    let path = unsafe {
        (libc::getauxval(libc::AT_EXECFN) as *const libc::c_char).as_ref().map(|path| CStr::from_ptr(path))
    };
    Path::new(OsStr::from_bytes(path.unwrap_or_default().to_bytes()))
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| libraries::has_name(path, prefix)).collect();
    paths.sort();
    paths
}
