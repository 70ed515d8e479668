//! Modules and kernels, for their debug info and profile info.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::api::{bytes, c_string, call, output};
use super::handle::{Handle, raw_handles};
use super::{Api, Context, Device, Result};
use crate::*;

/// Device code.
#[derive(Clone)]
pub struct Module {
    handle: Arc<Handle<ze_module_handle_t>>,
}

/// An entry point of a module.
#[derive(Clone)]
pub struct Kernel {
    handle: Arc<Handle<ze_kernel_handle_t>>,
}

raw_handles!(Module: ze_module_handle_t, Kernel: ze_kernel_handle_t);

/// What the compiler left in a kernel for instrumentation, when built with `-zet-profile-flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProfileInfo {
    /// `ZET_PROFILE_FLAG_`s.
    pub flags: zet_profile_flags_t,
    /// How many tokens describe it.
    pub token_count: u32,
}

impl Context {
    /// Compiles SPIR-V. The flag `-g` asks for debug info.
    pub fn module(&self, device: &Device, spirv: &[u8], flags: &str) -> Result<Module> {
        let api = self.api();
        let flags = c_string(flags, usize::MAX)?;
        let descriptor = ze_module_desc_t {
            stype: ZE_STRUCTURE_TYPE_MODULE_DESC,
            format: ZE_MODULE_FORMAT_IL_SPIRV,
            inputSize: spirv.len(),
            pInputModule: spirv.as_ptr(),
            pBuildFlags: flags.as_ptr(),
            ..Default::default()
        };
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zeModuleCreate(self.raw(), device.raw(), &descriptor, raw, null_mut())
            )
        })?;
        Ok(Module {
            handle: Handle::owned(api, raw, self.clone(), |api, raw| {
                call!(api, zeModuleDestroy(raw))
            }),
        })
    }
}

impl Module {
    /// # Safety
    /// `raw` must be a module of `api`'s, and outlive this and its kernels.
    pub unsafe fn from_raw(api: &Api, raw: ze_module_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
        }
    }

    /// An ELF file with DWARF, or from Intel's older compilers a `CTNI` container of one for each
    /// kernel.
    pub fn debug_info(&self) -> Result<Vec<u8>> {
        let format = ZET_MODULE_DEBUG_INFO_FORMAT_ELF_DWARF;
        bytes(|size, to| {
            call!(
                self.api(),
                zetModuleGetDebugInfo(self.raw(), format, size, to)
            )
        })
    }

    /// Makes the module's kernel of this name.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let api = self.api();
        let name = c_string(name, usize::MAX)?;
        let stype = ZE_STRUCTURE_TYPE_KERNEL_DESC;
        let descriptor = ze_kernel_desc_t {
            stype,
            pNext: null(),
            flags: 0,
            pKernelName: name.as_ptr(),
        };
        let raw = output(Default::default(), |raw| {
            call!(api, zeKernelCreate(self.raw(), &descriptor, raw))
        })?;
        Ok(Kernel {
            handle: Handle::owned(api, raw, self.clone(), |api, raw| {
                call!(api, zeKernelDestroy(raw))
            }),
        })
    }
}

impl Kernel {
    /// # Safety
    /// `raw` must be a kernel of `api`'s, and outlive this.
    pub unsafe fn from_raw(api: &Api, raw: ze_kernel_handle_t) -> Self {
        Self {
            handle: Handle::borrowed(api, raw, ()),
        }
    }

    /// Returns what the kernel offers to instrumentation.
    pub fn profile_info(&self) -> Result<ProfileInfo> {
        let blank = zet_profile_properties_t {
            stype: ZET_STRUCTURE_TYPE_PROFILE_PROPERTIES,
            ..Default::default()
        };
        let raw = output(blank, |to| {
            call!(self.api(), zetKernelGetProfileInfo(self.raw(), to))
        })?;
        Ok(ProfileInfo {
            flags: raw.flags,
            token_count: raw.numTokens,
        })
    }
}
