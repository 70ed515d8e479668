//! A binary's machine code, by address.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use lanescope_symbols::Elf;
use object::{Object, ObjectSection, ObjectSegment, SectionKind};

/// Compilers align a function to no more than this.
const MAX_ALIGNMENT: u64 = 64;

pub struct Code<'a> {
    /// Each loaded segment's address and bytes.
    segments: Vec<(u64, &'a [u8])>,
    /// The addresses of the sections that hold code, in order.
    pub sections: Vec<Range<u64>>,
}

impl<'a> Code<'a> {
    pub fn new(elf: &Elf<'a>) -> object::Result<Self> {
        let segments = elf
            .segments()
            .map(|segment| Ok((segment.address(), segment.data()?)));
        let mut code = Self {
            segments: segments.collect::<object::Result<_>>()?,
            sections: Vec::new(),
        };
        let text = elf
            .sections()
            .filter(|section| section.kind() == SectionKind::Text);
        let text =
            text.map(|section| section.address()..section.address().saturating_add(section.size()));
        code.sections = text
            .filter(|range| code.bytes(range.clone()).is_some())
            .collect();
        code.sections.sort_by_key(|range| range.start);
        Ok(code)
    }

    /// Returns the bytes from `address` to the end of its segment, which may hold data too.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        let within = |(start, bytes): &(u64, &'a [u8])| {
            bytes
                .get(address.checked_sub(*start)? as usize..)
                .filter(|rest| !rest.is_empty())
        };
        self.segments.iter().find_map(within).unwrap_or_default()
    }

    pub fn bytes(&self, range: Range<u64>) -> Option<&'a [u8]> {
        self.bytes_from(range.start)
            .get(..range.end.checked_sub(range.start)? as usize)
    }

    pub fn section_of(&self, address: u64) -> Option<&Range<u64>> {
        self.sections
            .iter()
            .find(|section| section.contains(&address))
    }

    pub fn decoder(&self, range: Range<u64>) -> Decoder<'a> {
        Decoder::with_ip(
            64,
            self.bytes(range.clone()).unwrap_or_default(),
            range.start,
            DecoderOptions::NONE,
        )
    }

    /// Returns the addresses of the filler that follows code which ends at `end`.
    pub fn padding_after(&self, end: u64) -> Range<u64> {
        let limit = self.section_of(end).map_or(end, |section| section.end);
        let decoder = self.decoder(end..limit.min(end.next_multiple_of(MAX_ALIGNMENT)));
        end..decoder
            .into_iter()
            .take_while(is_filler)
            .last()
            .map_or(end, |last| last.next_ip())
    }
}

pub fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

/// Whether the instruction after this one is reached from elsewhere, if at all.
pub fn is_dead_end(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    matches!(
        instruction.flow_control(),
        Return | UnconditionalBranch | IndirectBranch | Exception
    )
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

/// Returns the target of a jump or a call that names it.
pub fn branch_target(instruction: &Instruction) -> Option<u64> {
    Some(instruction.near_branch_target()).filter(|target| *target != 0)
}
