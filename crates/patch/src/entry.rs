//! Makes room for a jump at a function's entry, by moving the instructions that it displaces.
//!
//! The moved copy does what those instructions did, and then jumps back to the rest of the
//! function. Whatever in it was relative to the instruction pointer becomes a [`Reference`], which
//! the agent fills in once it knows where the copy lies.

use iced_x86::{ConditionCode, FlowControl, Instruction, Register};

use crate::code::{Code, branch_target, is_call, is_dead_end};
use crate::survey::Survey;
use crate::{JUMP_BYTES, Obstacle, Patch, Reference, Springboard};

const SHORT_JUMP_BYTES: u64 = 2;
/// A loop that goes back into the first bytes moves with them, if it ends within this many.
const MAX_MOVED_BYTES: u64 = 512;

pub struct Function<'a> {
    pub symbol: &'a [u8],
    /// The function's instructions, of which there is at least one.
    pub instructions: &'a [Instruction],
    /// Whether a loop may be moved. It may not where a thread can be cancelled in one, since moved
    /// code has no unwind table.
    pub may_move_loops: bool,
}

impl Function<'_> {
    fn start(&self) -> u64 {
        self.instructions[0].ip()
    }

    /// Returns the instructions that must move if `room` bytes are overwritten.
    fn displaced(
        &self,
        room: u64,
        code: &Code,
        survey: &Survey,
    ) -> Result<&[Instruction], Obstacle> {
        let all = self.instructions;
        let start = self.start();
        let mut count = all.partition_point(|instruction| instruction.ip() < start + room);
        let last = &all[count - 1];
        let padding = code.padding_after(last.next_ip());
        if last.next_ip() < start + room && !(is_dead_end(last) && padding.end >= start + room) {
            return Err(Obstacle::TooShort);
        }
        let leads_back = |instruction: &Instruction, end: u64| {
            !is_call(instruction)
                && branch_target(instruction).is_some_and(|target| (start..end).contains(&target))
        };
        while let Some(index) = all[count..]
            .iter()
            .rposition(|instruction| leads_back(instruction, all[count - 1].next_ip()))
        {
            if !self.may_move_loops {
                return Err(Obstacle::EnteredEarly);
            }
            count += index + 1;
        }

        let displaced = &all[..count];
        let end = all[count - 1].next_ip();
        // Nothing may return into moved code, since no unwind table covers it.
        let returns_into_it = displaced[..count - 1].iter().any(is_call)
            || is_call(&displaced[count - 1]) && end < start + room;
        let is_entered =
            (start + 1..end.max(start + room)).any(|address| survey.is_target(address));
        if returns_into_it || is_entered || end - start > MAX_MOVED_BYTES {
            // Where the function's own bytes are too few, what is entered is the next one.
            return Err(if end < start + room {
                Obstacle::TooShort
            } else {
                Obstacle::EnteredEarly
            });
        }
        Ok(displaced)
    }

    /// Plans the function's patch. With `may_spring`, the entry gets only a short jump to a
    /// [`Springboard`].
    ///
    /// The bytes that the patch takes count as targets from then on, so that no other patch takes
    /// them.
    pub fn patch(
        &self,
        code: &Code,
        survey: &mut Survey,
        may_spring: bool,
    ) -> Result<Patch, Obstacle> {
        let start = self.start();
        let room = if may_spring {
            SHORT_JUMP_BYTES
        } else {
            JUMP_BYTES as u64
        };
        let displaced = self.displaced(room, code, survey)?;
        let Moved {
            bytes: moved,
            references,
            ..
        } = Moved::new(displaced, code)?;
        let end = displaced[displaced.len() - 1].next_ip().max(start + room);
        let springboard = may_spring
            .then(|| find_springboard(start, code, survey))
            .transpose()?;
        let spring = springboard
            .iter()
            .flat_map(|springboard| springboard.address..springboard.address + JUMP_BYTES as u64);
        (start..start + room)
            .chain(spring)
            .for_each(|address| _ = survey.mark(address));
        let original = code
            .bytes(start..end)
            .ok_or(Obstacle::Undecodable)?
            .to_vec();
        Ok(Patch {
            symbol: self.symbol.to_vec(),
            address: start,
            original,
            springboard,
            moved,
            references,
        })
    }
}

/// Finds room for a whole jump in padding that a short jump from `entry` can reach.
fn find_springboard(entry: u64, code: &Code, survey: &Survey) -> Result<Springboard, Obstacle> {
    let from = entry + SHORT_JUMP_BYTES;
    let reach = from.saturating_add_signed(i8::MIN.into())..from + 128;
    let nearby = &survey.dead_ends[survey.dead_ends.partition_point(|end| *end < reach.start)..];
    // Padding is taken from its end, and a function that begins with a `nop` is none.
    let mut spare = nearby
        .iter()
        .take_while(|end| reach.contains(end))
        .filter_map(|end| {
            let padding = code.padding_after(*end);
            let is_taken =
                |address: &u64| survey.is_target(*address) || (entry..from).contains(address);
            let free_end = padding.clone().find(is_taken).unwrap_or(padding.end);
            free_end
                .checked_sub(JUMP_BYTES as u64)
                .filter(|address| *address >= padding.start)
        });
    let address = spare
        .find(|address| reach.contains(address))
        .ok_or(Obstacle::TooShort)?;
    let original = *code
        .bytes_from(address)
        .first_chunk()
        .ok_or(Obstacle::TooShort)?;
    Ok(Springboard { address, original })
}

#[derive(Default)]
struct Moved {
    bytes: Vec<u8>,
    references: Vec<Reference>,
    /// The references of jumps, which may lead to an instruction that has moved too.
    jumps: Vec<Reference>,
}

impl Moved {
    fn new(displaced: &[Instruction], code: &Code) -> Result<Self, Obstacle> {
        let mut moved = Self::default();
        let mut offsets = Vec::new();
        for instruction in displaced {
            offsets.push(moved.bytes.len() as i32);
            moved.add(instruction, code)?;
        }
        let last = &displaced[displaced.len() - 1];
        if !is_dead_end(last) && !is_call(last) {
            moved.add_relative(&[0xe9], last.next_ip());
        }
        for jump in std::mem::take(&mut moved.jumps) {
            match displaced
                .iter()
                .position(|instruction| instruction.ip() == jump.target)
            {
                Some(index) => {
                    let distance = offsets[index] - i32::from(jump.from);
                    moved.bytes[jump.offset.into()..][..4].copy_from_slice(&distance.to_le_bytes());
                }
                None if (displaced[0].ip()..last.next_ip()).contains(&jump.target) => {
                    return Err(Obstacle::Immovable);
                }
                None => moved.references.push(jump),
            }
        }
        Ok(moved)
    }

    /// Appends code that does at the new place what the instruction did at its old one.
    fn add(&mut self, instruction: &Instruction, code: &Code) -> Result<(), Obstacle> {
        match (instruction.flow_control(), branch_target(instruction)) {
            (FlowControl::UnconditionalBranch, Some(target)) => self.add_jump(&[0xe9], target),
            (FlowControl::ConditionalBranch, Some(target))
                if instruction.is_jcc_short_or_near() =>
            {
                // The library numbers conditions as the processor does, but from 1.
                let condition = instruction.condition_code() as u8 - ConditionCode::o as u8;
                self.add_jump(&[0x0f, 0x80 | condition], target);
            }
            (FlowControl::Call, Some(target)) => {
                self.push_address(instruction.next_ip());
                self.add_relative(&[0xe9], target);
            }
            (FlowControl::IndirectCall, _) if instruction.is_call_near_indirect() => {
                if [instruction.memory_base(), instruction.op0_register()].contains(&Register::RSP)
                {
                    return Err(Obstacle::Immovable);
                }
                self.push_address(instruction.next_ip());
                let start = self.bytes.len();
                self.copy(instruction, code)?;
                // A call and a jump share the opcode, and differ in the byte after it.
                let opcode = self.bytes[start..].iter().position(|byte| *byte == 0xff);
                self.bytes[start + opcode.ok_or(Obstacle::Immovable)? + 1] ^= (2 ^ 4) << 3;
            }
            (FlowControl::IndirectCall, _) | (_, Some(_)) => return Err(Obstacle::Immovable),
            _ => self.copy(instruction, code)?,
        }
        Ok(())
    }

    fn copy(&mut self, instruction: &Instruction, code: &Code) -> Result<(), Obstacle> {
        let range = instruction.ip()..instruction.next_ip();
        let start = self.bytes.len();
        self.bytes
            .extend(code.bytes(range.clone()).ok_or(Obstacle::Undecodable)?);
        if instruction.memory_base() == Register::EIP {
            return Err(Obstacle::Immovable);
        }
        if instruction.is_ip_rel_memory_operand() {
            let mut decoder = code.decoder(range);
            let again = decoder.decode();
            self.references.push(Reference {
                offset: (start + decoder.get_constant_offsets(&again).displacement_offset()) as u16,
                from: self.bytes.len() as u16,
                target: instruction.ip_rel_memory_address(),
            });
        }
        Ok(())
    }

    fn add_relative(&mut self, opcode: &[u8], target: u64) {
        self.bytes.extend(opcode.iter().chain(&[0; 4]));
        let from = self.bytes.len() as u16;
        self.references.push(Reference {
            offset: from - 4,
            from,
            target,
        });
    }

    fn add_jump(&mut self, opcode: &[u8], target: u64) {
        self.add_relative(opcode, target);
        self.jumps.extend(self.references.pop());
    }

    /// Appends code that pushes `address` and changes no register. A moved call must return to
    /// where it would have.
    fn push_address(&mut self, address: u64) {
        // push rax; push rax; lea rax, [rip + ...]
        self.add_relative(&[0x50, 0x50, 0x48, 0x8d, 0x05], address);
        // mov [rsp + 8], rax; pop rax
        self.bytes.extend([0x48, 0x89, 0x44, 0x24, 0x08, 0x58]);
    }
}
