//! Modules and kernels. Any bytes are a module, and it has every kernel that it is asked for.

#![allow(non_snake_case)]

use std::ffi::CString;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::code::Code;
use crate::device::{Device, MAX_GROUP_SIZE};
use crate::memory::Context;
use crate::settings::{self, Profile, Trap};
use crate::{
    array, at, debug, enumerate, give_bytes, implement, lock, objects, out, require, text,
};

pub const SIMD_WIDTH: u32 = 32;

struct Module {
    context: Arc<Context>,
    code: Arc<Code>,
    profile_flags: zet_profile_flags_t,
}

struct BuildLog(CString);

pub struct Kernel {
    module: Arc<Module>,
    name: CString,
    pub program: Arc<Program>,
    pub block: Mutex<[u32; 3]>,
}

/// What a launch needs of a kernel, and may keep after the kernel is destroyed.
pub struct Program {
    /// The name as the log and the settings have it.
    pub label: String,
    /// How long the kernel runs, or `None` if it never ends.
    pub duration_ns: Option<i64>,
    pub profile: Profile,
    pub trap: Option<Trap>,
    pub module_address: u64,
    pub code: Range<u64>,
}

impl Kernel {
    pub fn is_in(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.module.context, context)
    }
}

pub fn check_block(block: [u32; 3]) -> crate::Result {
    let total = block
        .iter()
        .try_fold(1_u32, |total, side| total.checked_mul(*side));
    require(
        total.is_some_and(|total| (1..=MAX_GROUP_SIZE).contains(&total)),
        ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION,
    )
}

fn profile_flags(options: &str) -> crate::Result<zet_profile_flags_t> {
    let Some((_, rest)) = options.split_once("-zet-profile-flags") else {
        return Ok(0);
    };
    let word = rest.split_whitespace().next().unwrap_or_default();
    let flags = u32::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let known = ZET_PROFILE_FLAG_REGISTER_REALLOCATION | ZET_PROFILE_FLAG_FREE_REGISTER_INFO;
    flags
        .filter(|flags| flags & !known == 0)
        .ok_or(ZE_RESULT_ERROR_MODULE_BUILD_FAILURE)
}

/// Intel's extension, by which tools match stall samples to kernels.
pub extern "C" fn zexKernelGetBaseAddress(
    kernel: ze_kernel_handle_t,
    address: *mut u64,
) -> ze_result_t {
    let give =
        |kernel: Arc<Kernel>| out(address).map(|address| *address = kernel.program.code.start);
    objects::get(kernel.0)
        .and_then(give)
        .err()
        .unwrap_or(ZE_RESULT_SUCCESS)
}

implement! {
    zeModuleCreate(context, device, descriptor, module, log) {
        let context = objects::get(context.0)?;
        let descriptor = at(descriptor)?;
        let module = out(module)?;
        let device = at(descriptor.pInputModule).and(objects::get::<Device>(device.0))?;
        require(descriptor.inputSize > 0, ZE_RESULT_ERROR_INVALID_SIZE)?;
        let profile_flags = profile_flags(&text(descriptor.pBuildFlags).unwrap_or_default().to_string_lossy())?;
        let code = Arc::new(Code::load(array(descriptor.pInputModule, descriptor.inputSize)?.to_vec()));
        debug::module_made(device, code.clone());
        module.0 = objects::add(Arc::new(Module { context, code, profile_flags }));
        out(log).into_iter().for_each(|log| log.0 = objects::add(Arc::new(BuildLog(CString::default()))));
        Ok(())
    }
    zeModuleGetFunctionPointer(module, name, pointer) {
        let addresses = objects::get::<Module>(module.0)?.code.addresses_of(text(name)?);
        out(pointer).map(|pointer| *pointer = addresses.start as *mut _)
    }
    zeModuleDestroy(module) {
        let code = objects::get::<Module>(module.0)?.code.clone();
        // The registry and this call hold one reference each, and any other is a kernel's.
        objects::remove_unless::<Module>(module.0, |module| Arc::strong_count(module) > 2)
            .map(|()| debug::module_gone(&code))
    }
    zeModuleGetProperties(module, properties) {
        objects::get::<Module>(module.0)?;
        out(properties).map(|properties| properties.flags = 0)
    }
    zeModuleGetNativeBinary(module, size, room) {
        give_bytes(size, room, &objects::get::<Module>(module.0)?.code.file)
    }
    zeModuleGetKernelNames(module, count, names) {
        let functions = &objects::get::<Module>(module.0)?.code.functions;
        enumerate(count, names, functions.len(), |index, name| *name = functions[index].0.as_ptr())
    }
    zetModuleGetDebugInfo(module, format, size, room) {
        let module = objects::get::<Module>(module.0)?;
        require(format == ZET_MODULE_DEBUG_INFO_FORMAT_ELF_DWARF, ZE_RESULT_ERROR_INVALID_ENUMERATION)?;
        give_bytes(size, room, &module.code.debug_info())
    }
    zeModuleBuildLogGetString(log, size, room) {
        give_bytes(size, room.cast(), objects::get::<BuildLog>(log.0)?.0.as_bytes_with_nul())
    }
    zeModuleBuildLogDestroy(log) { objects::remove::<BuildLog>(log.0) }

    zeKernelCreate(module, descriptor, kernel) {
        let module = objects::get::<Module>(module.0)?;
        let kernel = out(kernel)?;
        let name = CString::from(text(at(descriptor)?.pKernelName)?);
        require(!name.is_empty(), ZE_RESULT_ERROR_INVALID_KERNEL_NAME)?;
        let (label, settings): (String, _) = (name.to_string_lossy().into(), settings::get());
        let duration_ns = (settings.hang.as_deref() != Some(&label))
            .then(|| settings.kernel_ns_by_name.get(&*label).copied().unwrap_or(settings.kernel_ns));
        let profile = settings.profile(&label);
        let trap = settings.traps.get(&label).copied();
        let module_address = module.code.addresses.start;
        let code = module.code.addresses_of(&name);
        let program = Arc::new(Program { label, duration_ns, profile, trap, module_address, code });
        kernel.0 = objects::add(Arc::new(Kernel { module, name, program, block: Mutex::new([1; 3]) }));
        Ok(())
    }
    zeKernelDestroy(kernel) { objects::remove::<Kernel>(kernel.0) }
    zeKernelGetName(kernel, size, room) {
        give_bytes(size, room.cast(), objects::get::<Kernel>(kernel.0)?.name.as_bytes_with_nul())
    }
    zeKernelGetBinaryExp(kernel, size, room) {
        let kernel = objects::get::<Kernel>(kernel.0)?;
        let (Program { code, module_address, .. }, image) = (&*kernel.program, lock(&kernel.module.code.image));
        let byte_at = |address| image.get((address - module_address) as usize).copied().unwrap_or(0);
        give_bytes(size, room, &code.clone().map(byte_at).collect::<Vec<_>>())
    }
    zetKernelGetProfileInfo(kernel, properties) {
        let flags = objects::get::<Kernel>(kernel.0)?.module.profile_flags;
        let properties = out(properties)?;
        // Tokens would follow the structure, where the caller has no way to say that it left room.
        properties.flags = flags;
        properties.numTokens = 0;
        Ok(())
    }
    zeKernelGetProperties(kernel, properties) {
        let properties = objects::get::<Kernel>(kernel.0).and(out(properties))?;
        let maxSubgroupSize = SIMD_WIDTH;
        let maxNumSubgroups = MAX_GROUP_SIZE / SIMD_WIDTH;
        let ze_kernel_properties_t { stype, pNext, .. } = *properties;
        *properties =
            ze_kernel_properties_t { stype, pNext, maxSubgroupSize, maxNumSubgroups, ..Default::default() };
        Ok(())
    }
    zeKernelSetGroupSize(kernel, x, y, z) {
        let kernel = objects::get::<Kernel>(kernel.0)?;
        check_block([x, y, z]).map(|()| *lock(&kernel.block) = [x, y, z])
    }
    zeKernelSuggestGroupSize(kernel, width, height, depth, x, y, z) {
        objects::get::<Kernel>(kernel.0)?;
        require(width > 0 && height > 0 && depth > 0, ZE_RESULT_ERROR_INVALID_GLOBAL_WIDTH_DIMENSION)?;
        (*out(x)?, *out(y)?, *out(z)?) =
            ((1..=256).rfind(|size| width.is_multiple_of(*size)).unwrap_or(1), 1, 1);
        Ok(())
    }
    zeKernelSuggestMaxCooperativeGroupCount(kernel, count) {
        let threads: u32 = lock(&objects::get::<Kernel>(kernel.0)?.block).iter().product();
        out(count).map(|count| *count = 16 * MAX_GROUP_SIZE / threads)
    }
    zeKernelSetArgumentValue(kernel, _, _, _) { objects::get::<Kernel>(kernel.0).map(drop) }
    zeKernelSetIndirectAccess(kernel, _) { objects::get::<Kernel>(kernel.0).map(drop) }
    zeKernelSetCacheConfig(kernel, _) { objects::get::<Kernel>(kernel.0).map(drop) }
    zeKernelSetGlobalOffsetExp(kernel, _, _, _) { objects::get::<Kernel>(kernel.0).map(drop) }
}
