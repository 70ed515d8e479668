//! Which kernel and line an instruction on a device belongs to.
//!
//! The lock is never held across a call to the driver, which may be waiting for the thread that
//! watches faults.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Site, SiteId, SiteKind};
use lanescope_level_zero::*;
use lanescope_symbols::{DeviceCode, Place};
use rustc_hash::FxHashMap;

use crate::core::guard::lock;
use crate::core::recorder::{self, PerProcess, report_once};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::api::ops;

const MAX_DEBUG_BYTES: usize = 256 << 20;
const MAX_KNOWN_LINES: usize = 1 << 18;
/// How far a kernel is taken to reach, if no debug info says and no other begins sooner.
const ASSUMED_SIZE: u64 = 1 << 20;

/// What is known of an address.
#[derive(Clone, Default)]
pub struct CodeLocation {
    pub kernel: Option<(SiteId, Arc<str>)>,
    /// The offset from the kernel's start, or the address itself if no kernel is known.
    pub offset: u64,
    pub line: Option<Line>,
}

type Line = (SiteId, Arc<Place>);
/// A root device, and the low half of an address: all that the hardware gives, as code lies in one
/// 4 GiB heap.
type Key = (usize, u32);

struct Module {
    root: ze_device_handle_t,
    /// The debug info with its size in bytes, if there is any. It is read once a kernel has been
    /// made.
    debug_info: Option<Option<(Arc<DeviceCode>, usize)>>,
}

struct Kernel {
    module: ze_module_handle_t,
    name: Arc<str>,
    size: u64,
    code: Option<Arc<DeviceCode>>,
    site: Option<SiteId>,
    lines: FxHashMap<u64, Option<Line>>,
}

#[derive(Default)]
struct Code {
    modules: FxHashMap<ze_module_handle_t, Module>,
    kernels: BTreeMap<Key, Kernel>,
    debug_bytes: usize,
    sites: FxHashMap<Place, Line>,
    known_lines: usize,
}

static CODE: PerProcess<Mutex<Code>> = PerProcess::new();

/// Whether addresses will have to be resolved. Only stalls and faults have them. Which groups are
/// of stalls is known only later, so this goes by their names.
fn is_needed() -> bool {
    let is_of_stalls = |name: &String| name.to_lowercase().contains("stall") || name == "Active";
    crate::sources::shared::metrics::request()
        .is_some_and(|request| request.faults || request.sampled.iter().any(is_of_stalls))
}

pub fn add_module(root: ze_device_handle_t, module: ze_module_handle_t) {
    if is_needed() {
        lock(CODE.get()).modules.insert(
            module,
            Module {
                root,
                debug_info: None,
            },
        );
    }
}

pub fn remove_module(module: ze_module_handle_t) {
    let mut code = lock(CODE.get());
    if let Some(removed) = code.modules.remove(&module) {
        code.debug_bytes -= removed.debug_info.flatten().map_or(0, |(_, bytes)| bytes);
        code.kernels.retain(|_, kernel| kernel.module != module);
    }
}

/// Returns the module's device and debug info. That is read when its first kernel is made, by when
/// it has been linked.
fn learn(module: ze_module_handle_t) -> Option<(ze_device_handle_t, Option<Arc<DeviceCode>>)> {
    if lock(CODE.get()).modules.get(&module)?.debug_info.is_none() {
        // SAFETY: the program is in a call that uses the module.
        let bytes = unsafe { zet::Module::from_raw(&super::api(), module) }
            .debug_info()
            .unwrap_or_default();
        let fits = lock(CODE.get()).debug_bytes + bytes.len() <= MAX_DEBUG_BYTES;
        if !fits {
            report_once!(
                LossCode::NamesMissing,
                "some kernels have no source lines: their modules' debug info is over 256 MiB in all",
                ""
            );
        }
        let parsed = fits
            .then(|| DeviceCode::parse(&bytes).ok())
            .flatten()
            .map(|parsed| (Arc::new(parsed), bytes.len()));
        let code = &mut *lock(CODE.get());
        code.modules
            .get_mut(&module)?
            .debug_info
            .get_or_insert_with(|| parsed.inspect(|(_, bytes)| code.debug_bytes += bytes));
    }
    let code = lock(CODE.get());
    let Module { root, debug_info } = code.modules.get(&module)?;
    Some((*root, debug_info.clone().flatten().map(|(code, _)| code)))
}

pub fn add_kernel(module: ze_module_handle_t, name: &str) -> Option<()> {
    let (root, code) = learn(module)?;
    let described = code.as_ref().and_then(|code| code.kernel(name));
    let c_name = CString::new(name).ok()?;
    let mut pointer = std::ptr::null_mut();
    let address = match ze!(zeModuleGetFunctionPointer(
        module,
        c_name.as_ptr(),
        &mut pointer
    )) {
        ZE_RESULT_SUCCESS if !pointer.is_null() => pointer.addr() as u64,
        _ => described
            .map(|kernel| kernel.address)
            .filter(|address| *address != 0)?,
    };
    let size = described
        .map(|kernel| kernel.size)
        .filter(|size| *size > 0)
        .unwrap_or(ASSUMED_SIZE);
    let kernel = Kernel {
        module,
        name: name.into(),
        size,
        code,
        site: None,
        lines: FxHashMap::default(),
    };
    lock(CODE.get())
        .kernels
        .entry((root.0, address as u32))
        .or_insert(kernel);
    Some(())
}

/// Finds the kernel and the line of each address.
pub fn locate(root: ze_device_handle_t, addresses: &[u64]) -> Vec<CodeLocation> {
    let code = &mut *lock(CODE.get());
    if code.known_lines > MAX_KNOWN_LINES {
        code.kernels
            .values_mut()
            .for_each(|kernel| kernel.lines.clear());
        code.sites = FxHashMap::default();
        code.known_lines = 0;
    }
    let find = |address: &u64| {
        let (key, kernel) = code
            .kernels
            .range((root.0, 0)..=(root.0, *address as u32))
            .next_back()?;
        Some((*key, u64::from(*address as u32 - key.1))).filter(|(_, offset)| *offset < kernel.size)
    };
    let found: Vec<_> = addresses.iter().map(find).collect();
    // Debug info is parsed once for all the new places in a kernel.
    let mut new = BTreeMap::<_, Vec<_>>::new();
    for (key, offset) in found
        .iter()
        .flatten()
        .filter(|(key, offset)| !code.kernels[key].lines.contains_key(offset))
    {
        new.entry(*key).or_default().push(*offset);
    }
    new.into_iter()
        .for_each(|(key, offsets)| code.resolve(key, &offsets));
    let location = |(found, address): (Option<(Key, u64)>, &u64)| match found {
        Some((key, offset)) => {
            let Kernel {
                site, name, lines, ..
            } = &code.kernels[&key];
            CodeLocation {
                kernel: site.map(|site| (site, name.clone())),
                offset,
                line: lines[&offset].clone(),
            }
        }
        None => CodeLocation {
            offset: *address,
            ..CodeLocation::default()
        },
    };
    found.into_iter().zip(addresses).map(location).collect()
}

impl Code {
    fn resolve(&mut self, key: Key, offsets: &[u64]) {
        let Some(kernel) = self.kernels.get_mut(&key) else {
            return;
        };
        kernel.site = kernel
            .site
            .or_else(|| ops::define_kernel(kernel.name.as_bytes()));
        let places = kernel
            .code
            .as_ref()
            .and_then(|code| Some(code.places(code.kernel(&kernel.name)?, offsets)));
        let places = places.unwrap_or_else(|| vec![None; offsets.len()]);
        self.known_lines += offsets.len();
        for (offset, place) in offsets.iter().zip(places) {
            let line = place.and_then(|place| {
                if !self.sites.contains_key(&place) {
                    let file = (*place.file).into();
                    let line = place.line?;
                    let site = recorder::define(Site {
                        file,
                        line,
                        ..Site::named(SiteKind::Line, b"")
                    })?;
                    self.sites
                        .insert(place.clone(), (site, Arc::new(place.clone())));
                }
                self.sites.get(&place).cloned()
            });
            kernel.lines.insert(*offset, line);
        }
    }
}
