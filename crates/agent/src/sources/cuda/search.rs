//! Finds NVIDIA's libraries from inside the program.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lanescope_nvidia::Problem;
use lanescope_nvidia::driver::Driver;
use lanescope_nvidia::search::find_cupti;

use crate::hook::libraries::{self, Library};

/// Opens CUPTI. Two copies in one process clash, so the one that the program has loaded comes
/// first.
pub fn cupti() -> Result<Library, Problem> {
    let search = || {
        find_cupti(
            started_as(),
            &libraries::loaded_paths(),
            driver().as_ref(),
            Library::open,
        )
    };
    libraries::loaded("libcupti").map_or_else(search, Ok)
}

/// Returns the CUDA driver, if the program has loaded it.
pub fn driver() -> Option<Driver> {
    let library = libraries::loaded("libcuda.so")?;
    // SAFETY: it is the driver, and is never closed.
    unsafe { Driver::open(&|name| library.address(name)) }
}

/// Returns the path that the program was started by. Unlike `/proc/self/exe`, it stays inside a
/// virtual environment.
fn started_as() -> &'static Path {
    // SAFETY: the kernel puts a C string there, which lasts as long as the process.
    let path = unsafe {
        (libc::getauxval(libc::AT_EXECFN) as *const libc::c_char)
            .as_ref()
            .map(|path| CStr::from_ptr(path))
    };
    Path::new(OsStr::from_bytes(path.unwrap_or_default().to_bytes()))
}
