//! Says what an appended command is: a kernel's name and shape, a copy's size and direction.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use lanescope_format::record::{KernelShape, Memory, SiteId, Work};
use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use crate::core::peek;
use crate::sources::level_zero::driver::ze;
use crate::sources::level_zero::tools;
use crate::sources::shared::api::ops;

/// A command, as the program's arguments give it.
#[derive(Clone, Copy)]
pub enum Request {
    /// A kernel's launch. With no `block`, the size that was last set holds.
    Kernel {
        kernel: ze_kernel_handle_t,
        grid: [u32; 3],
        block: Option<[u32; 3]>,
    },
    Copy {
        from: End,
        to: End,
        amount: Amount,
    },
    Fill(usize),
    Barrier,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub enum End {
    Pointer(*const c_void),
    InContext(ze_context_handle_t, *const c_void),
    Image,
}

/// The size of a copy.
#[derive(Clone, Copy)]
pub enum Amount {
    Bytes(usize),
    Region(*const ze_copy_region_t),
    /// A region of an image, where null means all of it.
    Pixels(ze_image_handle_t, *const ze_image_region_t),
}

/// What the driver says of a kernel.
#[derive(Clone, Copy)]
struct KernelDetails {
    name: SiteId,
    simd_width: u32,
    shared_bytes: u32,
}

#[derive(Default)]
struct Kernel {
    /// The name as text, which is kept only if metrics are being recorded.
    name: Option<Arc<str>>,
    block: [u32; 3],
    /// The details, which are asked for at the first launch.
    details: Option<KernelDetails>,
}

/// The program's kernels and images.
#[derive(Default)]
pub struct Catalog {
    kernels: FxHashMap<ze_kernel_handle_t, Kernel>,
    /// The bytes in a pixel of each image, and the region that is all of it.
    pub images: FxHashMap<ze_image_handle_t, (u64, ze_image_region_t)>,
}

fn volume(width: u32, height: u32, depth: u32) -> u64 {
    u64::from(width).saturating_mul(u64::from(height.max(1)) * u64::from(depth.max(1)))
}

impl Catalog {
    pub fn add_kernel(&mut self, kernel: ze_kernel_handle_t) {
        self.kernels.insert(kernel, Kernel::default());
    }

    pub fn remove_kernel(&mut self, kernel: ze_kernel_handle_t) {
        self.kernels.remove(&kernel);
    }

    pub fn set_block(&mut self, kernel: ze_kernel_handle_t, block: [u32; 3]) {
        self.kernels.entry(kernel).or_default().block = block;
    }

    /// Returns the site and the name of a kernel that has been described.
    pub fn name(&self, kernel: ze_kernel_handle_t) -> Option<(SiteId, &Arc<str>)> {
        let kernel = self.kernels.get(&kernel)?;
        Some((kernel.details?.name, kernel.name.as_ref()?))
    }

    /// Returns a command's work and its SIMD width. A handle that was not seen being made may be
    /// wild, and is not shown to the driver.
    pub fn describe(
        &mut self,
        request: Request,
        context: Option<ze_context_handle_t>,
    ) -> Option<(Work, u32)> {
        let work = match request {
            Request::Kernel {
                kernel: handle,
                grid,
                block,
            } => {
                let mut unknown = Kernel::default();
                let kernel = match self.kernels.get_mut(&handle) {
                    Some(kernel) if kernel.details.is_some() => kernel,
                    Some(kernel) => kernel.learn(Some(handle)),
                    None => unknown.learn(None),
                };
                let KernelDetails {
                    name,
                    simd_width,
                    shared_bytes,
                } = kernel.details?;
                let shape = KernelShape {
                    grid,
                    block: block.unwrap_or(kernel.block),
                    registers: 0,
                    shared_bytes,
                };
                return Some((Work::Kernel { name, shape }, simd_width));
            }
            Request::Copy { from, to, amount } => Work::Copy {
                bytes: self.bytes(amount).unwrap_or(0),
                from: memory(from, context),
                to: memory(to, context),
            },
            Request::Fill(bytes) => Work::Fill {
                bytes: bytes as u64,
            },
            Request::Barrier => Work::Barrier,
        };
        Some((work, 0))
    }

    fn bytes(&self, amount: Amount) -> Option<u64> {
        match amount {
            Amount::Bytes(bytes) => Some(bytes as u64),
            Amount::Region(region) => {
                peek::value(region).map(|region| volume(region.width, region.height, region.depth))
            }
            Amount::Pixels(image, region) => {
                let (pixel_bytes, whole) = self.images.get(&image)?;
                let region = peek::value(region).unwrap_or(*whole);
                Some(volume(region.width, region.height, region.depth).saturating_mul(*pixel_bytes))
            }
        }
    }
}

impl Kernel {
    #[cold]
    fn learn(&mut self, handle: Option<ze_kernel_handle_t>) -> &mut Self {
        let mut properties = ze_kernel_properties_t {
            stype: ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES,
            ..Default::default()
        };
        let mut name = Vec::<u8>::new();
        let mut len = 0;
        if let Some(handle) = handle {
            ze!(zeKernelGetProperties(handle, &mut properties));
            ze!(zeKernelGetName(handle, &mut len, null_mut()));
            name.resize(len + 1, 0);
            ze!(zeKernelGetName(handle, &mut len, name.as_mut_ptr().cast()));
        }
        self.name =
            tools::is_wanted().then(|| String::from_utf8_lossy(ops::until_nul(&name)).into());
        self.details = ops::define_kernel(&name).map(|name| KernelDetails {
            name,
            simd_width: properties.maxSubgroupSize,
            shared_bytes: properties.localMemSize,
        });
        self
    }
}

fn memory(end: End, own_context: Option<ze_context_handle_t>) -> Memory {
    let (context, pointer) = match (end, own_context) {
        (End::Image, _) => return Memory::Device,
        (End::InContext(context, pointer), _) | (End::Pointer(pointer), Some(context)) => {
            (context, pointer)
        }
        (End::Pointer(_), None) => return Memory::Unknown,
    };
    let stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
    let mut properties = ze_memory_allocation_properties_t {
        stype,
        ..Default::default()
    };
    let is_known = context != ze_context_handle_t::NULL
        && ze!(zeMemGetAllocProperties(
            context,
            pointer,
            &mut properties,
            null_mut()
        )) == ZE_RESULT_SUCCESS;
    match properties.type_ {
        _ if !is_known => Memory::Unknown,
        ZE_MEMORY_TYPE_UNKNOWN => Memory::Pageable,
        ZE_MEMORY_TYPE_DEVICE => Memory::Device,
        ZE_MEMORY_TYPE_SHARED => Memory::Shared,
        _ => Memory::Pinned,
    }
}
