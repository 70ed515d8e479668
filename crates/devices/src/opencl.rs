//! OpenCL's devices. That API has no metrics.

use std::ffi::c_void;
use std::ptr::null_mut;

use libloading::Library;

use super::{Device, Problem};

const ALL_TYPES: u64 = 0xffff_ffff;
const NAME: u32 = 0x102b;
const MEMORY_BYTES: u32 = 0x101f;
const MAX_HANDLES: usize = 64;

type Handle = *mut c_void;
type Platforms = unsafe extern "C" fn(u32, *mut Handle, *mut u32) -> i32;
type Devices = unsafe extern "C" fn(Handle, u64, u32, *mut Handle, *mut u32) -> i32;
type Info = unsafe extern "C" fn(Handle, u32, usize, *mut c_void, *mut usize) -> i32;

/// Runs one of OpenCL's queries that fill a list of handles. A failure gives an empty list, since
/// that is also how OpenCL says that there is nothing to list.
fn handles(query: impl FnOnce(u32, *mut Handle, *mut u32) -> i32) -> Vec<Handle> {
    let mut handles = vec![null_mut(); MAX_HANDLES];
    let mut count = 0;
    let status = query(MAX_HANDLES as u32, handles.as_mut_ptr(), &mut count);
    handles.truncate(if status == 0 { count as usize } else { 0 });
    handles
}

pub fn devices() -> Result<Vec<Device>, Problem> {
    // SAFETY: the library is an OpenCL loader, which stays loaded, and each type is that of cl.h.
    unsafe {
        let Ok(library) = Library::new("libOpenCL.so.1").map(std::mem::ManuallyDrop::new) else {
            return Ok(Vec::new());
        };
        let lacks = |error: libloading::Error| Problem {
            cause: format!("lacks a function: {error}"),
            fix: "install ocl-icd or Khronos's loader".into(),
        };
        let platforms = library
            .get::<Platforms>(c"clGetPlatformIDs")
            .map_err(lacks)?;
        let devices = library.get::<Devices>(c"clGetDeviceIDs").map_err(lacks)?;
        let info = library.get::<Info>(c"clGetDeviceInfo").map_err(lacks)?;

        let platforms = handles(|room, list, count| platforms(room, list, count));
        let all = platforms.into_iter().flat_map(|platform| {
            handles(|room, list, count| devices(platform, ALL_TYPES, room, list, count))
        });
        let describe = |(index, handle): (usize, Handle)| {
            let mut name = [0_u8; 1024];
            let mut bytes = 0_u64;
            info(
                handle,
                NAME,
                name.len(),
                name.as_mut_ptr().cast(),
                null_mut(),
            );
            let has_memory = info(
                handle,
                MEMORY_BYTES,
                size_of::<u64>(),
                (&raw mut bytes).cast(),
                null_mut(),
            ) == 0;
            Device {
                backend: "opencl",
                device: index.to_string(),
                name: String::from_utf8_lossy(
                    name.split(|byte| *byte == 0).next().unwrap_or_default(),
                )
                .into(),
                memory_bytes: has_memory.then_some(bytes),
                groups: Vec::new(),
                problem: None,
            }
        };
        Ok(all.enumerate().map(describe).collect())
    }
}
