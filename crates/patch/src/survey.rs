//! Makes one pass over all of a binary's code, to learn where other code jumps into each function
//! and what its tail calls lead to.
//!
//! In doubt an address counts as a target, which can only ever leave a function unpatched.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Register};
use lanescope_symbols::{Elf, Symbol};
use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashSet;

use crate::code::{Code, branch_target, is_call, is_dead_end, is_filler};
use crate::frames::UnwindTables;

/// The imports that act on where they were called from.
const USE_THEIR_CALLER: [&[u8]; 4] = [b"dlopen", b"dlmopen", b"dlsym", b"dlvsym"];
const MAX_TABLE_ENTRIES: usize = 1 << 16;

pub struct Survey {
    /// A bit for each byte of each section, set if it is reached other than by its own function's
    /// direct jumps.
    targets: Vec<(Range<u64>, Vec<u64>)>,
    /// Functions, and slots of imports, that lead by tail calls to one that uses its return
    /// address.
    pub pass_return_address: FxHashSet<u64>,
    /// Each tail call, as the address of its function and that of its target.
    tail_calls: Vec<(u64, u64)>,
    /// The end of each function whose last instruction does not run on, in order.
    pub dead_ends: Vec<u64>,
}

impl Survey {
    pub fn new(elf: &Elf, code: &Code, symbols: &[Symbol], tables: &mut UnwindTables) -> Self {
        let bits = |section: &Range<u64>| {
            (
                section.clone(),
                vec![0; (section.end - section.start).div_ceil(64) as usize],
            )
        };
        let mut survey = Self {
            targets: code.sections.iter().map(bits).collect(),
            pass_return_address: FxHashSet::default(),
            tail_calls: Vec::new(),
            dead_ends: Vec::new(),
        };
        survey.read_relocations(elf);
        for section in &code.sections {
            let within = symbols
                .iter()
                .filter(|symbol| section.contains(&symbol.address));
            let mut symbols = within.peekable();
            let mut done = section.start;
            while let Some(symbol) = symbols.next() {
                let next = symbols.peek().map_or(section.end, |next| next.address);
                survey.mark(symbol.address);
                survey.scan(code, done..symbol.address, false);
                done = next.min(symbol.address.saturating_add(symbol.size));
                survey.scan(code, symbol.address..done, true);
            }
            survey.scan(code, done..section.end, false);
        }
        survey.find_users_of_return_address(code, symbols, tables);
        survey.follow_tail_calls();
        survey
    }

    pub fn is_target(&self, address: u64) -> bool {
        self.targets
            .iter()
            .find(|(section, _)| section.contains(&address))
            .is_some_and(|(section, bits)| {
                let offset = address - section.start;
                bits[offset as usize / 64] >> (offset % 64) & 1 != 0
            })
    }

    /// Notes an address as a target. Returns whether it is in code.
    pub fn mark(&mut self, address: u64) -> bool {
        let section = self
            .targets
            .iter_mut()
            .find(|(section, _)| section.contains(&address));
        section
            .map(|(section, bits)| {
                let offset = address - section.start;
                bits[offset as usize / 64] |= 1 << (offset % 64);
            })
            .is_some()
    }

    fn read_relocations(&mut self, elf: &Elf) {
        let imports = elf.dynamic_symbol_table();
        for (slot, relocation) in elf.dynamic_relocations().into_iter().flatten() {
            match relocation.target() {
                RelocationTarget::Symbol(index) => {
                    let Some(symbol) = imports
                        .as_ref()
                        .and_then(|table| table.symbol_by_index(index).ok())
                    else {
                        continue;
                    };
                    let uses_caller = symbol
                        .name_bytes()
                        .is_ok_and(|name| USE_THEIR_CALLER.contains(&name));
                    self.pass_return_address.extend(uses_caller.then_some(slot));
                    self.tail_calls
                        .extend(symbol.is_definition().then(|| (slot, symbol.address())));
                }
                _ => _ = self.mark(relocation.addend() as u64),
            }
        }
    }

    /// Notes the targets and tail calls of some code. What no symbol covers is not `is_function`:
    /// it holds the stubs of imports, and a stripped binary's own functions.
    fn scan(&mut self, code: &Code, range: Range<u64>, is_function: bool) {
        let mut decoder = code.decoder(range.clone());
        let mut instruction = Instruction::default();
        let mut tables = Vec::new();
        let mut has_switch = false;
        let mut start = range.start;
        let mut is_between = false;
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            is_between = is_dead_end(&instruction) || is_between && is_filler(&instruction);
            if let Some(target) = branch_target(&instruction) {
                let is_call = is_call(&instruction);
                let leaves = !range.contains(&target);
                if is_call || leaves {
                    self.mark(target);
                }
                self.tail_calls
                    .extend((leaves && !is_call).then_some((start, target)));
            } else if instruction.flow_control() == FlowControl::IndirectBranch
                && instruction.is_ip_rel_memory_operand()
            {
                self.tail_calls
                    .push((start, instruction.ip_rel_memory_address()));
            } else if is_function {
                has_switch |= instruction.flow_control() == FlowControl::IndirectBranch;
                if matches!(instruction.memory_base(), Register::RIP | Register::None) {
                    let address = instruction.memory_displacement64();
                    tables.extend((address != 0 && !self.mark(address)).then_some(address));
                }
            }
            if is_between && !is_function {
                start = instruction.next_ip();
            }
        }
        self.dead_ends.extend(
            (is_function && is_dead_end(&instruction) && !range.is_empty()).then_some(range.end),
        );
        tables
            .into_iter()
            .filter(|_| has_switch)
            .for_each(|table| self.mark_table(code, table, &range));
    }

    /// Reads what may be a switch's table, both as offsets and as addresses, for as long as it
    /// leads into code.
    fn mark_table(&mut self, code: &Code, table: u64, function: &Range<u64>) {
        let bytes = code.bytes_from(table);
        let offsets = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| table.wrapping_add_signed(i32::from_le_bytes(*entry).into()));
        let addresses = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| u64::from_le_bytes(*entry));
        let is_code = |target: &u64| code.section_of(*target).is_some();
        let entries = offsets
            .take_while(is_code)
            .chain(addresses.take_while(is_code));
        entries
            .take(MAX_TABLE_ENTRIES)
            .filter(|target| function.contains(target))
            .for_each(|target| _ = self.mark(target));
    }

    fn find_users_of_return_address(
        &mut self,
        code: &Code,
        symbols: &[Symbol],
        tables: &mut UnwindTables,
    ) {
        let called: FxHashSet<_> = self.tail_calls.iter().map(|(_, to)| *to).collect();
        let mut users = FxHashSet::default();
        for symbol in symbols
            .iter()
            .filter(|symbol| called.contains(&symbol.address))
        {
            let instructions = Vec::from_iter(
                code.decoder(symbol.address..symbol.address.saturating_add(symbol.size)),
            );
            users.extend(
                tables
                    .uses_return_address(&instructions)
                    .then_some(symbol.address),
            );
        }
        let callers = self.tail_calls.iter().filter(|(_, to)| users.contains(to));
        self.pass_return_address
            .extend(callers.map(|(from, _)| *from));
    }

    fn follow_tail_calls(&mut self) {
        let tail_calls = std::mem::take(&mut self.tail_calls);
        let mut known = 0;
        while std::mem::replace(&mut known, self.pass_return_address.len()) != known {
            for (from, to) in &tail_calls {
                if self.pass_return_address.contains(to) {
                    self.pass_return_address.insert(*from);
                }
            }
        }
    }
}
