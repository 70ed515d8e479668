//! Gives gimli a binary's debug sections, which distributions compress, and share among binaries.

use std::io::Read;
use std::sync::OnceLock;

use gimli::{
    BaseAddresses, Dwarf, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, SectionId, UnwindSection,
};
use object::{CompressedData, CompressionFormat, Object, ObjectSection};

use crate::{Binary, Elf, Error};

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// The sections that lead from an address to a line. The others, such as variables' locations, stay
/// compressed.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// The sections of one file that had to be decompressed.
#[derive(Default)]
pub struct Inflated([OnceLock<Vec<u8>>; NEEDED.len()]);

pub fn load(binary: &Binary) -> Result<Dwarf<Reader<'_>>, Error> {
    let [own, shared] = &binary.inflated;
    let elf = binary.debug_elf()?;
    let mut dwarf = Dwarf::load(|id| Ok::<_, Error>(section(&elf, id, own)))?;
    if let Some(elf) = binary.shared_debug_elf() {
        dwarf.load_sup(|id| Ok::<_, Error>(section(&elf, id, shared)))?;
    }
    Ok(dwarf)
}

/// Returns where the function that holds `address` begins. `index` is `.eh_frame_hdr` and `frames`
/// is `.eh_frame`, each with its address.
pub fn function_start(index: (u64, &[u8]), frames: (u64, &[u8]), address: u64) -> Option<u64> {
    let bases = BaseAddresses::default()
        .set_eh_frame_hdr(index.0)
        .set_eh_frame(frames.0);
    let index = EhFrameHdr::new(index.1, LittleEndian)
        .parse(&bases, 8)
        .ok()?;
    let frames = EhFrame::new(frames.1, LittleEndian);
    let entry = index
        .table()?
        .fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset);
    entry.ok().map(|entry| entry.initial_address())
}

fn section<'a>(elf: &Elf<'a>, id: SectionId, inflated: &'a Inflated) -> Reader<'a> {
    let bytes = NEEDED
        .iter()
        .position(|needed| *needed == id)
        .and_then(|index| {
            let section = elf.section_by_name(id.name())?.compressed_data().ok()?;
            Some(match section.format {
                CompressionFormat::None => section.data,
                _ => &inflated.0[index].get_or_init(|| inflate(section).unwrap_or_default())[..],
            })
        });
    EndianSlice::new(bytes.unwrap_or_default(), LittleEndian)
}

fn inflate(section: CompressedData) -> Option<Vec<u8>> {
    let decoder: Box<dyn Read> = match section.format {
        CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(section.data)),
        CompressionFormat::Zstandard => Box::new(zstd::Decoder::with_buffer(section.data).ok()?),
        _ => return None,
    };
    let mut bytes = Vec::new();
    decoder
        .take(section.uncompressed_size)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(bytes)
}
