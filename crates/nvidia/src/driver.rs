//! Asks the CUDA driver about its devices. None of this needs a context.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};

use crate::{Lookup, function};

const NO_DEVICE: c_int = 100;
/// The status from the toolkit's stub of `libcuda.so`, which is only there to be linked against.
const ONLY_A_STUB: c_int = 34;

type TextQuery = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;

pub struct Driver {
    start: unsafe extern "C" fn(c_uint) -> c_int,
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    memory: unsafe extern "C" fn(*mut usize, c_int) -> c_int,
    name: TextQuery,
    bus_id: TextQuery,
}

impl Driver {
    /// # Safety
    /// `lookup` must search `libcuda.so`, which must stay loaded.
    pub unsafe fn open(lookup: Lookup) -> Option<Self> {
        // SAFETY: the types are those of cuda.h.
        unsafe {
            Some(Self {
                start: function(lookup, c"cuInit")?,
                version: function(lookup, c"cuDriverGetVersion")?,
                count: function(lookup, c"cuDeviceGetCount")?,
                memory: function(lookup, c"cuDeviceTotalMem_v2")?,
                name: function(lookup, c"cuDeviceGetName")?,
                bus_id: function(lookup, c"cuDeviceGetPCIBusId")?,
            })
        }
    }

    /// Returns the newest major version of CUDA that the driver can run, such as 13.
    pub fn major_version(&self) -> Option<u32> {
        let mut version = 0;
        // SAFETY: it writes one number.
        (unsafe { (self.version)(&mut version) } == 0).then_some(version as u32 / 1000)
    }

    /// Initialises the driver. Returns the number of devices, or CUDA's error.
    pub fn start(&self) -> Result<u32, c_int> {
        let mut count = 0;
        // SAFETY: the first takes no pointer, and the second writes one number.
        match unsafe { ((self.start)(0), (self.count)(&mut count)) } {
            (0, 0) => Ok(count as u32),
            (NO_DEVICE | ONLY_A_STUB, _) => Ok(0),
            (0, error) | (error, _) => Err(error),
        }
    }

    pub fn memory_bytes(&self, device: u32) -> Option<u64> {
        let mut bytes = 0;
        // SAFETY: it writes one number.
        (unsafe { (self.memory)(&mut bytes, device as c_int) } == 0).then_some(bytes as u64)
    }

    pub fn name(&self, device: u32) -> Option<String> {
        ask(self.name, device).map(|name| name.to_string_lossy().into())
    }

    /// Returns the device's PCI address. NVML numbers devices in its own way, and finds them by
    /// this.
    pub(crate) fn bus_id(&self, device: u32) -> Option<CString> {
        ask(self.bus_id, device)
    }
}

fn ask(query: TextQuery, device: u32) -> Option<CString> {
    let mut text = [0_u8; 256];
    // SAFETY: it writes no more than the length that it is given.
    let status = unsafe {
        query(
            text.as_mut_ptr().cast(),
            text.len() as c_int,
            device as c_int,
        )
    };
    CStr::from_bytes_until_nul(&text)
        .ok()
        .filter(|_| status == 0)
        .map(CString::from)
}
