//! What the ICD loader calls. A process may hold several loaders, as when pyopencl brings its own.

use std::ffi::c_void;
use std::sync::Once;

use lanescope_wire::loss::LossCode;
use lanescope_wire::settings::Runtimes;

use super::runtime::{self, INVALID_VALUE, SUCCESS};
use super::{hooks, pending};
use crate::{libraries, session, shield};

const LAYER_API_VERSION: u32 = 0x4240;
const LAYER_NAME: u32 = 0x4241;

static FIRST_LOADER: Once = Once::new();

#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(name: u32, size: usize, room: *mut c_void, size_out: *mut usize) -> i32 {
    // SAFETY: the loader passes the places for an answer.
    unsafe {
        match name {
            LAYER_API_VERSION => runtime::answer(&[100_u32], size, room, size_out),
            LAYER_NAME => runtime::answer(b"lanescope\0", size, room, size_out),
            _ => INVALID_VALUE,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(
    len: u32,
    below: *const usize,
    len_out: *mut u32,
    table_out: *mut *const usize,
) -> i32 {
    if below.is_null() || len_out.is_null() || table_out.is_null() {
        return INVALID_VALUE;
    }
    // SAFETY: the loader passes its table, and two places to write.
    unsafe {
        let table = std::slice::from_raw_parts(below, len as usize).to_vec().leak();
        shield::run(None, || wrap(table));
        (*len_out, *table_out) = (len, table.as_ptr());
    }
    SUCCESS
}

/// Newer loaders skip a layer that lacks this and the next.
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayerWithProperties(
    len: u32,
    below: *const usize,
    len_out: *mut u32,
    table_out: *mut *const usize,
    _properties: *const u64,
) -> i32 {
    // SAFETY: the loader's own call, passed on.
    unsafe { clInitLayer(len, below, len_out, table_out) }
}

#[unsafe(no_mangle)]
extern "C" fn clDeinitLayer() -> i32 {
    shield::run((), pending::finish);
    SUCCESS
}

fn wrap(table: &mut [usize]) -> Option<()> {
    let options =
        session::get().map(|session| session.settings.options).filter(|it| it.gpu == Runtimes::All)?;
    let mut is_first = false;
    FIRST_LOADER.call_once(|| {
        is_first = true;
        hooks::install(options);
        // Every loader's calls will go through this one's functions.
        libraries::keep_loaded(table[0] as *const c_void);
    });
    runtime::each_slot(&mut |slot, name, function, wrapper| {
        let Some(entry) = table.get_mut(slot).filter(|entry| **entry != 0) else { return };
        // A function that is given an object finds its driver through it, so any loader's will do. The others
        // depend on the loader's own list of platforms.
        let is_for_any_loader =
            !["Platform", "ExtensionFunctionAddress", "clGetDeviceIDs", "ContextFromType"]
                .iter()
                .any(|word| name.contains(word));
        if is_first {
            *entry = function.stand_in(*entry, wrapper.addr(), is_work(name), options);
        } else if is_for_any_loader && function.below() != 0 {
            *entry = function.stand_in(function.below(), wrapper.addr(), is_work(name), options);
        }
    });
    Some(())
}

/// Whether the function launches, copies, allocates, compiles or waits.
fn is_work(name: &str) -> bool {
    let words = ["Enqueue", "Finish", "WaitFor", "CreateBuffer", "CreateImage", "SVMAlloc", "SVMFree"];
    words.iter().any(|word| name.contains(word))
        || ["clBuildProgram", "clCompileProgram", "clLinkProgram"].contains(&name)
}

/// At exit: a driver that is loaded, with no call to this layer, shows a loader that has no layers.
pub fn report_if_untraced() {
    let drivers =
        ["libnvidia-opencl", "libpocl", "libigdrcl", "libintelocl", "libamdocl", "libRusticlOpenCL"];
    let is_driver = |path: &std::path::PathBuf| drivers.iter().any(|name| libraries::has_name(path, name));
    if session::get().is_some_and(|session| session.settings.options.gpu == Runtimes::All)
        && !FIRST_LOADER.is_completed()
        && libraries::loaded_paths().iter().any(is_driver)
    {
        session::report(
            LossCode::DeviceUnrecorded,
            "OpenCL calls and device work were not recorded: the program's libOpenCL does not load layers",
            "name one that does in LD_PRELOAD, such as the system's ocl-icd 2.3; the CUDA toolkit's does not",
        );
    }
}
