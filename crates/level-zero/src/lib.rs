//! Level Zero's types and constants under their C names, and lists of its functions for macros to
//! expand. Nothing here links to the loader. `scripts/bindings/level_zero.py` writes `generated/`.
//!
//! Each list is a macro that hands its entries to the macro that it is given:
//!
//! - `each_aggregate!` gives `handle NAME {}`, `struct NAME { FIELD: TYPE, .. }` and `union NAME { .. }`.
//! - `each_table!` gives `GETTER { MINOR FUNCTION(PARAMETER: TYPE [TARGET], ..) -> TYPE; .. }`, in the order of
//!   the table's slots. The table has a slot from version 1.`MINOR`. `TARGET` says when a pointer leads to a
//!   value (`input`, `output`, `both`, or `text` for a string that is an output), and may name its length.
//! - `each_result!` gives the name of each result.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

pub mod zet;

use std::ffi::{c_char, c_void};

include!("generated/constants.rs");
include!("generated/each_aggregate.rs");
include!("generated/each_result.rs");
include!("generated/each_table.rs");

macro_rules! define {
    ($($kind:ident $name:ident { $($fields:tt)* })*) => { $(define!(@$kind $name $($fields)*);)* };
    (@handle $name:ident) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl $name {
            pub const NULL: Self = Self(0);
        }
    };
    (@$kind:ident $name:ident $($field:ident: $type:ty),*) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub $kind $name { $(pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: zeros are valid for integers, floats and raw pointers, and it holds
                // nothing else.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

each_aggregate!(define);

/// A prologue or an epilogue of the API tracer. `params` leads to a pointer to each of the call's
/// arguments.
pub type ze_callback_t = unsafe extern "C" fn(
    params: *mut c_void,
    result: ze_result_t,
    pTracerUserData: *mut c_void,
    ppTracerInstanceUserData: *mut *mut c_void,
);

/// Whether a table that was asked for at `version` has a slot that came with 1.`minor`.
pub const fn has_slot(version: ze_api_version_t, minor: u32) -> bool {
    version >= ZE_API_VERSION_1_0 + minor
}

/// Returns the size of a pixel, or `None` for the planar and packed video formats, whose pixels
/// have no one size.
pub fn pixel_bytes(layout: ze_image_format_layout_t) -> Option<u64> {
    Some(match layout {
        ZE_IMAGE_FORMAT_LAYOUT_8 | ZE_IMAGE_FORMAT_LAYOUT_Y8 => 1,
        ZE_IMAGE_FORMAT_LAYOUT_16
        | ZE_IMAGE_FORMAT_LAYOUT_8_8
        | ZE_IMAGE_FORMAT_LAYOUT_5_6_5
        | ZE_IMAGE_FORMAT_LAYOUT_5_5_5_1
        | ZE_IMAGE_FORMAT_LAYOUT_4_4_4_4
        | ZE_IMAGE_FORMAT_LAYOUT_Y16 => 2,
        ZE_IMAGE_FORMAT_LAYOUT_8_8_8 => 3,
        ZE_IMAGE_FORMAT_LAYOUT_32
        | ZE_IMAGE_FORMAT_LAYOUT_8_8_8_8
        | ZE_IMAGE_FORMAT_LAYOUT_16_16
        | ZE_IMAGE_FORMAT_LAYOUT_10_10_10_2
        | ZE_IMAGE_FORMAT_LAYOUT_11_11_10 => 4,
        ZE_IMAGE_FORMAT_LAYOUT_16_16_16 => 6,
        ZE_IMAGE_FORMAT_LAYOUT_16_16_16_16 | ZE_IMAGE_FORMAT_LAYOUT_32_32 => 8,
        ZE_IMAGE_FORMAT_LAYOUT_32_32_32 => 12,
        ZE_IMAGE_FORMAT_LAYOUT_32_32_32_32 => 16,
        _ => return None,
    })
}

impl ze_image_desc_t {
    /// Returns the whole image as a region. A side that its type does not have is 1.
    pub fn region(&self) -> ze_image_region_t {
        let (height, depth) = match self.type_ {
            ZE_IMAGE_TYPE_1DARRAY => (self.arraylevels, 1),
            ZE_IMAGE_TYPE_2D => (self.height, 1),
            ZE_IMAGE_TYPE_2DARRAY => (self.height, self.arraylevels),
            ZE_IMAGE_TYPE_3D => (self.height, self.depth),
            _ => (1, 1),
        };
        ze_image_region_t {
            width: self.width as u32,
            height,
            depth,
            ..Default::default()
        }
    }
}
