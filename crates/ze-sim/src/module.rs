//! Modules and kernels. Any bytes are a module, and it has every kernel that it is asked for.

#![allow(non_snake_case)]

use std::ffi::CString;
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::device::{Device, MAX_GROUP_SIZE};
use crate::memory::Context;
use crate::{array, at, give_bytes, implement, lock, objects, out, require, settings, text};

const SIMD_WIDTH: u32 = 32;

struct Module {
    context: Arc<Context>,
    bytes: Vec<u8>,
}

struct BuildLog(CString);

pub struct Kernel {
    module: Arc<Module>,
    name: CString,
    /// The name as the log and the settings have it.
    pub label: Arc<str>,
    /// `None` if it never ends.
    pub duration_ns: Option<i64>,
    block: Mutex<[u32; 3]>,
}

impl Kernel {
    pub fn is_in(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.module.context, context)
    }
}

pub fn check_block(block: [u32; 3]) -> crate::Result {
    let total = block.iter().try_fold(1_u32, |total, side| total.checked_mul(*side));
    require(
        total.is_some_and(|total| (1..=MAX_GROUP_SIZE).contains(&total)),
        ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION,
    )
}

implement! {
    zeModuleCreate(context, device, descriptor, module, log) {
        let (context, descriptor, module) = (objects::get(context.0)?, at(descriptor)?, out(module)?);
        objects::get::<Device>(device.0).and(at(descriptor.pInputModule))?;
        require(descriptor.inputSize > 0, ZE_RESULT_ERROR_INVALID_SIZE)?;
        let bytes = array(descriptor.pInputModule, descriptor.inputSize)?.to_vec();
        module.0 = objects::add(Arc::new(Module { context, bytes }));
        out(log).into_iter().for_each(|log| log.0 = objects::add(Arc::new(BuildLog(CString::default()))));
        Ok(())
    }
    zeModuleDestroy(module) {
        // The registry and this call hold one reference each, and any other is a kernel's.
        objects::remove_unless::<Module>(module.0, |module| Arc::strong_count(module) > 2)
    }
    zeModuleGetProperties(module, properties) {
        objects::get::<Module>(module.0)?;
        out(properties).map(|properties| properties.flags = 0)
    }
    zeModuleGetNativeBinary(module, size, room) {
        give_bytes(size, room, &objects::get::<Module>(module.0)?.bytes)
    }
    zeModuleGetKernelNames(module, count, _) {
        objects::get::<Module>(module.0).and(out(count)).map(|count| *count = 0)
    }
    zeModuleBuildLogGetString(log, size, room) {
        give_bytes(size, room.cast(), objects::get::<BuildLog>(log.0)?.0.as_bytes_with_nul())
    }
    zeModuleBuildLogDestroy(log) { objects::remove::<BuildLog>(log.0) }

    zeKernelCreate(module, descriptor, kernel) {
        let (module, kernel) = (objects::get(module.0)?, out(kernel)?);
        let name = CString::from(text(at(descriptor)?.pKernelName)?);
        require(!name.is_empty(), ZE_RESULT_ERROR_INVALID_KERNEL_NAME)?;
        let (label, settings): (Arc<str>, _) = (name.to_string_lossy().into(), settings::get());
        let duration_ns = (settings.hang.as_deref() != Some(&label))
            .then(|| settings.kernel_ns_by_name.get(&*label).copied().unwrap_or(settings.kernel_ns));
        kernel.0 =
            objects::add(Arc::new(Kernel { module, name, label, duration_ns, block: Mutex::new([1; 3]) }));
        Ok(())
    }
    zeKernelDestroy(kernel) { objects::remove::<Kernel>(kernel.0) }
    zeKernelGetName(kernel, size, room) {
        give_bytes(size, room.cast(), objects::get::<Kernel>(kernel.0)?.name.as_bytes_with_nul())
    }
    zeKernelGetProperties(kernel, properties) {
        let properties = objects::get::<Kernel>(kernel.0).and(out(properties))?;
        let (maxSubgroupSize, maxNumSubgroups) = (SIMD_WIDTH, MAX_GROUP_SIZE / SIMD_WIDTH);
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
