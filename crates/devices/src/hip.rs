//! HIP's devices. Their metrics are not recorded.

use std::ffi::{CStr, c_char, c_int};

use libloading::Library;

use super::{Device, Problem};

const NO_DEVICE: c_int = 100;

pub fn devices() -> Result<Vec<Device>, Problem> {
    let names = [
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so",
        "/opt/rocm/lib/libamdhip64.so",
    ];
    // SAFETY: the library is AMD's runtime, which stays loaded, and each type is that of
    // hip_runtime_api.h.
    unsafe {
        let Some(library) = names.into_iter().find_map(|name| Library::new(name).ok()) else {
            return Ok(Vec::new());
        };
        let library = std::mem::ManuallyDrop::new(library);
        let broken = |cause: String| Problem {
            cause,
            fix: "check the installation with rocminfo".into(),
        };
        let lacks = |error: libloading::Error| broken(format!("lacks a function: {error}"));
        let count_of = library
            .get::<unsafe extern "C" fn(*mut c_int) -> c_int>(c"hipGetDeviceCount")
            .map_err(lacks)?;
        let name_of = library
            .get::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>(c"hipDeviceGetName")
            .map_err(lacks)?;
        let memory_of = library
            .get::<unsafe extern "C" fn(*mut usize, c_int) -> c_int>(c"hipDeviceTotalMem")
            .map_err(lacks)?;

        let mut count = 0;
        match count_of(&mut count) {
            0 | NO_DEVICE => {}
            error => {
                return Err(broken(format!(
                    "counting its devices fails with error {error}"
                )));
            }
        }
        let device = |index| {
            let mut name = [0; 256];
            let mut bytes = 0;
            name_of(name.as_mut_ptr(), name.len() as c_int - 1, index);
            Device {
                backend: "hip",
                device: index.to_string(),
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into(),
                memory_bytes: (memory_of(&mut bytes, index) == 0).then_some(bytes as u64),
                groups: Vec::new(),
                problem: Some(Problem {
                    cause: "lanescope records no metrics of AMD's devices".into(),
                    fix: "use AMD's own rocprofv3 --pmc for them".into(),
                }),
            }
        };
        Ok((0..count).map(device).collect())
    }
}
