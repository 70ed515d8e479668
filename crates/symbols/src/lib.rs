//! What a binary says of its code: ELF symbols, lines and inlined functions, and the names that people wrote.

mod binary;
mod device_code;
mod dwarf;
mod names;
mod symbolizer;

pub use self::binary::{Binary, Elf, Error, Symbol, library_folders};
pub use self::device_code::{DeviceCode, DeviceKernel};
pub use self::dwarf::function_start;
pub use self::names::{demangle, original, shorten, spellings, truncate};
pub use self::symbolizer::{Frame, PLT, Place, Symbolizer};
