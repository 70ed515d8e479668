//! Finds where a function's return address lies at each of its instructions, and whether the
//! function touches it.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    ParsedEhFrameHdr, RegisterRule, UnwindContext, UnwindSection, X86_64,
};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use lanescope_symbols::Elf;
use object::{Object, ObjectSection};

use crate::Obstacle;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Where the return address lies: a register, and an offset from it.
type Place = (Register, i64);

const AT_ENTRY: Place = (Register::RSP, 0);

pub struct UnwindTables<'a> {
    frames: EhFrame<Bytes<'a>>,
    index: Option<ParsedEhFrameHdr<Bytes<'a>>>,
    bases: BaseAddresses,
    context: Box<UnwindContext<usize>>,
}

impl<'a> UnwindTables<'a> {
    pub fn new(elf: &Elf<'a>) -> Self {
        let section = |name| {
            let section = elf.section_by_name(name);
            section
                .and_then(|section| Some((section.address(), section.data().ok()?)))
                .unwrap_or_default()
        };
        let frames = section(".eh_frame");
        let index = section(".eh_frame_hdr");
        let bases = BaseAddresses::default()
            .set_eh_frame(frames.0)
            .set_eh_frame_hdr(index.0);
        Self {
            frames: EhFrame::new(frames.1, LittleEndian),
            index: EhFrameHdr::new(index.1, LittleEndian).parse(&bases, 8).ok(),
            bases,
            context: Box::default(),
        }
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Bytes<'a>>> {
        let table = self.index.as_ref()?.table()?;
        table
            .fde_for_address(&self.frames, &self.bases, address, EhFrame::cie_from_offset)
            .ok()
    }

    pub fn end_of(&self, address: u64) -> Option<u64> {
        self.entry(address).map(|entry| entry.end_address())
    }

    /// Returns where the return address lies in the function at `start`. Each place holds up to the
    /// address given with it.
    fn places(&mut self, start: u64) -> Option<Vec<(u64, Option<Place>)>> {
        let entry = self.entry(start)?;
        let mut rows = entry
            .rows(&self.frames, &self.bases, &mut self.context)
            .ok()?;
        let mut places = Vec::new();
        while let Some(row) = rows.next_row().ok()? {
            let place = match (row.cfa(), row.register(X86_64::RA)) {
                (
                    CfaRule::RegisterAndOffset { register, offset },
                    Some(RegisterRule::Offset(below)),
                ) => general_register(*register)
                    .map(|register| (register, offset.wrapping_add(below))),
                // A function that realigns its stack keeps a copy above its frame pointer.
                (CfaRule::Expression(_), _) => Some((Register::RBP, 8)),
                _ => None,
            };
            places.extend((row.end_address() > start).then_some((row.end_address(), place)));
        }
        Some(places)
    }

    /// Checks that a function can be patched. It will return through a stub, so it must have a
    /// return address and must leave that alone.
    pub fn check(&mut self, instructions: &[Instruction]) -> Result<(), Obstacle> {
        let start = instructions.first().ok_or(Obstacle::NoSize)?.ip();
        let places = self
            .places(start)
            .unwrap_or_else(|| guess_places(instructions));
        if places
            .first()
            .is_none_or(|(_, place)| *place != Some(AT_ENTRY))
        {
            return Err(Obstacle::NoFunction);
        }
        if touches_any(instructions, &places) {
            Err(Obstacle::UsesReturnAddress)
        } else {
            Ok(())
        }
    }

    /// Whether the code touches its return address. It may be a part of a function, which does not
    /// begin with that address on top.
    pub fn uses_return_address(&mut self, instructions: &[Instruction]) -> bool {
        instructions.first().is_some_and(|first| {
            touches_any(
                instructions,
                &self
                    .places(first.ip())
                    .unwrap_or_else(|| guess_places(instructions)),
            )
        })
    }
}

fn touches_any(instructions: &[Instruction], places: &[(u64, Option<Place>)]) -> bool {
    instructions.iter().any(|instruction| {
        let row = places.get(places.partition_point(|(end, _)| *end <= instruction.ip()));
        row.and_then(|(_, place)| *place)
            .is_some_and(|place| touches(instruction, place))
    })
}

fn general_register(dwarf: gimli::Register) -> Option<Register> {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
    let by_number = [
        RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15,
    ];
    by_number.get(usize::from(dwarf.0)).copied()
}

/// Guesses the places for code with no unwind table. It follows the stack pointer in the order of
/// addresses, until a frame pointer takes over.
fn guess_places(instructions: &[Instruction]) -> Vec<(u64, Option<Place>)> {
    let mut depth = 0;
    let mut deepest = 0;
    let mut places = Vec::new();
    for instruction in instructions {
        places.push((instruction.next_ip(), Some((Register::RSP, depth))));
        let operands = (instruction.op0_register(), instruction.op1_register());
        let immediate = instruction.try_immediate(1).map_or(0, |value| value as i64);
        depth += match (instruction.mnemonic(), operands) {
            (Mnemonic::Mov, (Register::RBP, Register::RSP)) => {
                places.push((u64::MAX, Some((Register::RBP, depth))));
                break;
            }
            (Mnemonic::Sub, (Register::RSP, _)) => immediate,
            (Mnemonic::Add, (Register::RSP, _)) => -immediate,
            (Mnemonic::Call, _) => 0,
            // What follows was jumped to from the function's body.
            (Mnemonic::Ret, _) => deepest - depth,
            _ => -i64::from(instruction.stack_pointer_increment()),
        };
        deepest = deepest.max(depth);
    }
    places
}

fn touches(instruction: &Instruction, place: Place) -> bool {
    let has_memory_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let operand = (
        instruction.memory_base(),
        instruction.memory_displacement64() as i64,
    );
    match instruction.mnemonic() {
        Mnemonic::Pop => place == AT_ENTRY,
        Mnemonic::Lea | Mnemonic::Nop => false,
        // A function that realigns its stack makes its copy of the return address in this way.
        Mnemonic::Push if !matches!(place.0, Register::RSP | Register::RBP) => false,
        // Compilers write a fence as a locked `or` of 0 into the top of the stack.
        _ if instruction.has_lock_prefix() => false,
        _ => has_memory_operand && instruction.memory_index() == Register::None && operand == place,
    }
}
