//! Where a module's code lies on the device, and its debug info. An ELF file's functions are its
//! kernels.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use crate::{lock, settings};

/// As on Intel's devices, all code lies in one heap of 4 GiB, and instruction pointers count from
/// its start.
pub const INSTRUCTION_BASE: u64 = 0x8000_0000_0000;
const HEAP_BYTES: u64 = 4 << 30;
const MODULE_ALIGNMENT: u64 = 64 << 10;
/// A section that asks for a higher address is placed after the others.
const MAX_SECTION_ADDRESS: u64 = 16 << 20;
/// The size of a kernel that the module does not hold. It is placed after the module's own code.
const INVENTED_BYTES: u64 = 256;
const MAX_INVENTED: u64 = 1024;
const CONTAINER_MAGIC: &[u8] = b"CTNI";

pub struct Code {
    /// The bytes that the module was made from.
    pub file: Vec<u8>,
    pub addresses: Range<u64>,
    /// The bytes at the first addresses, which a debugger may change. The rest are zeros.
    pub image: Mutex<Vec<u8>>,
    /// Each function's name, and its offsets in the image.
    pub functions: Vec<(std::ffi::CString, Range<u64>)>,
    invented_from: u64,
    invented: Mutex<Vec<Box<[u8]>>>,
}

impl Code {
    pub fn load(file: Vec<u8>) -> Self {
        let mut image = Vec::new();
        let mut functions = Vec::new();
        if let Ok(elf) = object::File::parse(&*file) {
            for section in elf
                .sections()
                .filter(|section| section.kind() == SectionKind::Text)
            {
                let is_free =
                    (image.len() as u64..MAX_SECTION_ADDRESS).contains(&section.address());
                let start = if is_free {
                    section.address()
                } else {
                    image.len().next_multiple_of(64) as u64
                };
                image.resize(start as usize, 0);
                image.extend(section.data().unwrap_or_default());
                let inside = elf
                    .symbols()
                    .filter(|symbol| symbol.section_index() == Some(section.index()));
                functions.extend(
                    inside
                        .filter(|symbol| symbol.kind() == SymbolKind::Text)
                        .filter_map(|symbol| {
                            let start = symbol
                                .address()
                                .checked_sub(section.address())?
                                .checked_add(start)?;
                            let end = start
                                .checked_add(symbol.size())
                                .filter(|end| *end <= image.len() as u64)?;
                            Some((
                                std::ffi::CString::new(symbol.name_bytes().ok()?).ok()?,
                                start..end,
                            ))
                        }),
                );
            }
        }
        static USED: AtomicU64 = AtomicU64::new(0);
        let invented_from = (image.len() as u64).next_multiple_of(INVENTED_BYTES);
        let bytes =
            (invented_from + INVENTED_BYTES * MAX_INVENTED).next_multiple_of(MODULE_ALIGNMENT);
        let start =
            INSTRUCTION_BASE + MODULE_ALIGNMENT + USED.fetch_add(bytes, Relaxed) % (HEAP_BYTES / 2);
        let image = Mutex::new(image);
        let invented = Mutex::default();
        Self {
            file,
            addresses: start..start + bytes,
            image,
            functions,
            invented_from,
            invented,
        }
    }

    pub fn addresses_of(&self, kernel: &std::ffi::CStr) -> Range<u64> {
        let known = self.functions.iter().find(|(name, _)| **name == *kernel);
        let Range { start, end } = known.map_or_else(
            || self.invent(kernel.to_bytes()),
            |(_, offsets)| offsets.clone(),
        );
        self.addresses.start + start..self.addresses.start + end
    }

    fn invent(&self, name: &[u8]) -> Range<u64> {
        let mut names = lock(&self.invented);
        let index = names
            .iter()
            .position(|known| **known == *name)
            .unwrap_or_else(|| {
                names.push(name.into());
                names.len() - 1
            });
        let start = self.invented_from + index as u64 % MAX_INVENTED * INVENTED_BYTES;
        start..start + INVENTED_BYTES
    }

    /// Returns the debug info, which is empty for a module that was made from neither an ELF file
    /// nor a container.
    pub fn debug_info(&self) -> Vec<u8> {
        let is_elf = self.file.starts_with(b"\x7fELF");
        if is_elf && settings::get().wraps_debug_info {
            self.container()
        } else if is_elf || self.file.starts_with(CONTAINER_MAGIC) {
            self.file.clone()
        } else {
            Vec::new()
        }
    }

    /// Wraps the file as Intel's older compiler does: seven words that end with the count, and then
    /// each kernel's name and file.
    fn container(&self) -> Vec<u8> {
        let words = |words: &[usize]| {
            words
                .iter()
                .flat_map(|word| (*word as u32).to_le_bytes())
                .collect()
        };
        let mut parts: Vec<Vec<u8>> = vec![
            CONTAINER_MAGIC.into(),
            words(&[0, 0, 0, 0, 0, self.functions.len()]),
        ];
        for (name, _) in &self.functions {
            let mut name = name.as_bytes_with_nul().to_vec();
            name.resize(name.len().next_multiple_of(4), 0);
            parts.extend([
                words(&[name.len(), self.file.len(), 0]),
                name,
                self.file.clone(),
            ]);
        }
        parts.concat()
    }
}
