//! The debug info of a Level Zero module: one ELF file, or Intel's `CTNI` container with one for
//! each kernel.

use object::{Object, ObjectSection};

use lanescope_knowledge::ownership::is_library;

use crate::{Binary, Error, Place, Symbolizer};

const CONTAINER_MAGIC: &[u8] = b"CTNI";
/// The container's header is seven words, of which the last counts the kernels.
const COUNT_OFFSET: usize = 24;

pub struct DeviceCode {
    binaries: Vec<Binary>,
    kernels: Vec<DeviceKernel>,
}

pub struct DeviceKernel {
    pub name: String,
    /// The kernel's address in its file. That is its address on the device if the driver has placed
    /// it there, and else 0.
    pub address: u64,
    pub size: u64,
    binary: usize,
}

fn take_word(rest: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize)
}

/// Returns the name and the ELF file of each kernel in a container. An entry is three sizes, and
/// then what they measure: the name, the file, and data of the compiler's.
fn entries(container: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let mut rest = container.get(COUNT_OFFSET..)?;
    let entry = |rest: &mut _| {
        let [name, elf, other] = [take_word(rest)?, take_word(rest)?, take_word(rest)?];
        let name = rest.split_off(..name.next_multiple_of(4))?;
        let elf = rest.split_off(..elf)?;
        rest.split_off(..other)?;
        Some((name.split(|byte| *byte == 0).next()?, elf))
    };
    (0..take_word(&mut rest)?)
        .map(|_| entry(&mut rest))
        .collect()
}

impl DeviceCode {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut code = Self {
            binaries: Vec::new(),
            kernels: Vec::new(),
        };
        if !bytes.starts_with(CONTAINER_MAGIC) {
            return code.add(None, bytes).map(|()| code);
        }
        for (name, elf) in entries(bytes)
            .ok_or(Error::NotElf)?
            .into_iter()
            .filter(|(_, elf)| !elf.is_empty())
        {
            code.add(Some(name), elf)?;
        }
        Ok(code)
    }

    /// Adds the kernels of one ELF file. A file from a container has just the kernel `only`, and
    /// may have no symbol for it.
    fn add(&mut self, only: Option<&[u8]>, elf: &[u8]) -> Result<(), Error> {
        let file = Binary::from_bytes(elf)?;
        let binary = self.binaries.len();
        let kernel = |name, address, size| DeviceKernel {
            name: String::from_utf8_lossy(name).into(),
            address,
            size,
            binary,
        };
        let functions = file.functions()?;
        match only.zip(file.elf()?.section_by_name(".text")) {
            Some((name, text)) if functions.iter().all(|function| function.name != name) => {
                self.kernels.push(kernel(name, text.address(), text.size()));
            }
            _ => self.kernels.extend(
                functions
                    .iter()
                    .map(|function| kernel(function.name, function.address, function.size)),
            ),
        }
        self.binaries.push(file);
        Ok(())
    }

    pub fn kernel(&self, name: &str) -> Option<&DeviceKernel> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }

    /// Returns the line of each instruction at these offsets into the kernel. Code that was inlined
    /// from an installed header counts as the line that called it.
    pub fn places(&self, kernel: &DeviceKernel, offsets: &[u64]) -> Vec<Option<Place>> {
        let symbolizer = Symbolizer::new(&self.binaries[kernel.binary]).ok();
        let place = |offset: &u64| {
            let frames = symbolizer
                .as_ref()?
                .frames(kernel.address.wrapping_add(*offset));
            let places: Vec<_> = frames
                .into_iter()
                .filter_map(|frame| frame.place.filter(|place| place.line.is_some()))
                .collect();
            places
                .iter()
                .find(|place| !is_library(&place.file))
                .or(places.first())
                .cloned()
        };
        offsets.iter().map(place).collect()
    }
}
