//! Contexts, allocations and images. All of it is the host's memory.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::device::{Device, Driver, MAX_ALLOCATION_BYTES};
use crate::{Result, at, engine, implement, lock, objects, out, require};

#[derive(Default)]
pub struct Context {
    /// The context's allocations, by address.
    allocations: Mutex<BTreeMap<usize, Allocation>>,
}

struct Allocation {
    block: Arc<Block>,
    kind: ze_memory_type_t,
    device: ze_device_handle_t,
}

/// Allocated memory. Commands hold the blocks that they use, so one that is freed too early is not
/// written after.
pub struct Block {
    pub start: usize,
    layout: Layout,
}

pub struct Image {
    pub block: Arc<Block>,
    pub pixel_bytes: usize,
    pub whole: ze_image_region_t,
}

impl Block {
    fn new(bytes: usize, alignment: usize) -> Result<Arc<Self>> {
        require(
            (1..=MAX_ALLOCATION_BYTES).contains(&(bytes as u64)),
            ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
        )?;
        require(
            alignment == 0 || alignment.is_power_of_two(),
            ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT,
        )?;
        let layout = Layout::from_size_align(bytes, alignment.max(64))
            .or(Err(ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT))?;
        // SAFETY: the size is not zero.
        let start = unsafe { std::alloc::alloc_zeroed(layout) }.expose_provenance();
        require(start != 0, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
            .map(|()| Arc::new(Self { start, layout }))
    }

    fn end(&self) -> usize {
        self.start + self.layout.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { std::alloc::dealloc(self.start as *mut u8, self.layout) };
    }
}

impl Context {
    fn find<T>(&self, pointer: *const c_void, read: impl FnOnce(&Allocation) -> T) -> Option<T> {
        let allocations = lock(&self.allocations);
        let (_, allocation) = allocations.range(..=pointer.addr()).next_back()?;
        (pointer.addr() < allocation.block.end()).then(|| read(allocation))
    }

    /// Returns the block that holds these bytes, or `None` for the program's own memory.
    pub fn block_of(&self, pointer: *const c_void, bytes: usize) -> Result<Option<Arc<Block>>> {
        require(!pointer.is_null(), ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        let block = self.find(pointer, |allocation| allocation.block.clone());
        require(
            block
                .as_ref()
                .is_none_or(|block| bytes <= block.end() - pointer.addr()),
            ZE_RESULT_ERROR_INVALID_SIZE,
        )?;
        Ok(block)
    }
}

fn allocate(
    context: ze_context_handle_t,
    (kind, device): (ze_memory_type_t, ze_device_handle_t),
    [bytes, alignment]: [usize; 2],
    pointer: *mut *mut c_void,
) -> Result {
    let context = objects::get::<Context>(context.0)?;
    let pointer = out(pointer)?;
    objects::optional::<Device>(device.0)?;
    let block = Block::new(bytes, alignment)?;
    *pointer = block.start as *mut c_void;
    lock(&context.allocations).insert(
        block.start,
        Allocation {
            block,
            kind,
            device,
        },
    );
    Ok(())
}

fn create_context(
    driver: ze_driver_handle_t,
    descriptor: *const ze_context_desc_t,
    context: *mut ze_context_handle_t,
) -> Result {
    objects::get::<Driver>(driver.0).and(at(descriptor))?;
    out(context).map(|context| context.0 = objects::add(Arc::new(Context::default())))
}

fn free(context: ze_context_handle_t, pointer: *mut c_void) -> Result {
    let context = objects::get::<Context>(context.0)?;
    require(!pointer.is_null(), ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
    lock(&context.allocations)
        .remove(&pointer.addr())
        .map(drop)
        .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)
}

implement! {
    zeContextCreate(driver, descriptor, context) { create_context(driver, descriptor, context) }
    zeContextCreateEx(driver, descriptor, _, _, context) { create_context(driver, descriptor, context) }
    zeContextDestroy(context) { objects::remove::<Context>(context.0) }
    zeContextGetStatus(context) { objects::get::<Context>(context.0).and(engine::check_not_lost()) }
    zeContextSystemBarrier(context, _) { objects::get::<Context>(context.0).map(drop) }
    zeContextMakeMemoryResident(context, _, pointer, bytes) {
        objects::get::<Context>(context.0)?.block_of(pointer, bytes).map(drop)
    }
    zeContextEvictMemory(context, _, pointer, bytes) {
        objects::get::<Context>(context.0)?.block_of(pointer, bytes).map(drop)
    }

    zeMemAllocHost(context, descriptor, bytes, alignment, pointer) {
        at(descriptor)?;
        allocate(context, (ZE_MEMORY_TYPE_HOST, ze_device_handle_t::NULL), [bytes, alignment], pointer)
    }
    zeMemAllocDevice(context, descriptor, bytes, alignment, device, pointer) {
        at(descriptor).and(objects::get::<Device>(device.0))?;
        allocate(context, (ZE_MEMORY_TYPE_DEVICE, device), [bytes, alignment], pointer)
    }
    zeMemAllocShared(context, on_device, on_host, bytes, alignment, device, pointer) {
        at(on_device).and(at(on_host))?;
        allocate(context, (ZE_MEMORY_TYPE_SHARED, device), [bytes, alignment], pointer)
    }
    zeMemFree(context, pointer) { free(context, pointer) }
    zeMemFreeExt(context, _, pointer) { free(context, pointer) }
    zeMemGetAllocProperties(context, pointer, properties, device) {
        require(!pointer.is_null(), ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        let found =
            objects::get::<Context>(context.0)?.find(pointer, |found| (found.kind, found.block.start, found.device));
        let ((kind, start, owner), properties) = (found.unwrap_or_default(), out(properties)?);
        properties.type_ = kind;
        properties.id = start as u64;
        properties.pageSize = 4096;
        out(device).into_iter().for_each(|device| *device = owner);
        Ok(())
    }
    zeMemGetAddressRange(context, pointer, start, bytes) {
        let block =
            objects::get::<Context>(context.0)?.block_of(pointer, 0)?.ok_or(ZE_RESULT_ERROR_UNKNOWN)?;
        out(start).into_iter().for_each(|start| *start = block.start as *mut c_void);
        out(bytes).into_iter().for_each(|bytes| *bytes = block.layout.size());
        Ok(())
    }

    zeImageCreate(context, device, descriptor, image) {
        objects::get::<Context>(context.0).and(objects::get::<Device>(device.0))?;
        let descriptor = at(descriptor)?;
        let image = out(image)?;
        let pixel_bytes =
            pixel_bytes(descriptor.format.layout).ok_or(ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT)? as usize;
        let whole = descriptor.region();
        let bytes = [whole.width, whole.height, whole.depth]
            .iter()
            .fold(pixel_bytes, |bytes, side| bytes.saturating_mul(*side as usize));
        image.0 = objects::add(Arc::new(Image { block: Block::new(bytes, 0)?, pixel_bytes, whole }));
        Ok(())
    }
    zeImageDestroy(image) { objects::remove::<Image>(image.0) }
}
