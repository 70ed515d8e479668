//! Calls CUPTI's profiler, and explains its errors to a user.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::parameters::{FUNCTIONS, Initialize, Parameters};
use crate::{Lookup, Problem, function, text};

pub(crate) const OUT_OF_MEMORY: c_int = 8;

const SENSORS_STILL_WORK: &str = "--metrics power needs no counters";

pub struct Profiler {
    functions: Vec<unsafe extern "C" fn(*mut c_void) -> c_int>,
    result_name: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
}

pub(crate) struct Error {
    pub status: c_int,
    name: String,
    function: &'static CStr,
}

impl Profiler {
    /// # Safety
    /// `lookup` must search CUPTI, which must stay loaded.
    pub unsafe fn open(lookup: Lookup) -> Result<Self, Problem> {
        let lacks = |name: &CStr| {
            Problem::new(
                format!(
                    "this CUPTI lacks {}, which came with CUDA 12.6",
                    name.to_string_lossy()
                ),
                format!(
                    "use CUDA 12.6 or later, or name its libcupti.so in LANESCOPE_CUPTI; {SENSORS_STILL_WORK}"
                ),
            )
        };
        // SAFETY: the types are those of CUPTI's headers.
        unsafe {
            let functions = FUNCTIONS
                .iter()
                .map(|name| function(lookup, name).ok_or_else(|| lacks(name)));
            let name = c"cuptiGetResultString";
            let profiler = Self {
                functions: functions.collect::<Result<_, _>>()?,
                result_name: function(lookup, name).ok_or_else(|| lacks(name))?,
            };
            profiler.call(Initialize::default()).map_err(|error| match error.status {
                15 | 999 => Problem::new(
                    format!("CUPTI's profiler cannot start ({})", error.name),
                    "keep libnvperf_host.so and libnvperf_target.so beside a libcupti.so that is no newer than \
                     the driver; some sandboxes allow no counters",
                ),
                _ => error.into(),
            })?;
            Ok(profiler)
        }
    }

    /// Calls the function that takes these parameters, and gives them back with their outputs.
    ///
    /// # Safety
    /// Their pointers and handles must be what the function expects.
    pub(crate) unsafe fn call<P: Parameters>(&self, mut parameters: P) -> Result<P, Error> {
        // SAFETY: `P::INDEX` picks the function that takes this structure, whose pointers the
        // caller vouches for. A status's name is a static C string.
        unsafe {
            let status = self.functions[P::INDEX]((&raw mut parameters).cast());
            if status == 0 {
                return Ok(parameters);
            }
            let mut name = std::ptr::null();
            let is_named = (self.result_name)(status, &mut name) == 0;
            let name = if is_named {
                text(name)
            } else {
                format!("CUPTI error {status}")
            };
            Err(Error {
                status,
                name,
                function: FUNCTIONS[P::INDEX],
            })
        }
    }
}

impl From<Error> for Problem {
    fn from(
        Error {
            status,
            name,
            function,
        }: Error,
    ) -> Self {
        match status {
            35 => Self::new(
                "the driver lets only administrators read its counters",
                format!(
                    "put 'options nvidia NVreg_RestrictProfilingToAdminUsers=0' in a file in /etc/modprobe.d and \
                     reboot, or run as root with CAP_SYS_ADMIN; {SENSORS_STILL_WORK}"
                ),
            ),
            40 => Self::new(
                "the hypervisor lets this virtual GPU read no counters",
                format!(
                    "have its administrator enable profiling for this vGPU; {SENSORS_STILL_WORK}"
                ),
            ),
            26 => Self::new(
                "its counters are busy: another process, rank or profiler is reading them",
                "record metrics in one process for each GPU, and stop Nsight or DCGM (dcgmi profile --pause)",
            ),
            27 | 33 | 41..=46 => Self::new(
                format!("it has no counters that can be read in this way ({name})"),
                format!("lanescope devices lists what it has; {SENSORS_STILL_WORK}"),
            ),
            _ => Self::new(
                format!("{} failed with {name}", function.to_string_lossy()),
                crate::search::OTHER_CUPTI_FIX,
            ),
        }
    }
}

/// A buffer whose layout only CUPTI knows, aligned to eight bytes.
#[derive(Default)]
pub(crate) struct Image {
    words: Vec<u64>,
    pub bytes: usize,
}

impl Image {
    pub fn new(bytes: usize) -> Self {
        Self {
            words: vec![0; bytes.div_ceil(8)],
            bytes,
        }
    }

    pub fn start(&self) -> *const u8 {
        self.words.as_ptr().cast()
    }

    pub fn start_mut(&mut self) -> *mut u8 {
        self.words.as_mut_ptr().cast()
    }
}
