//! Finds the functions, files and lines behind an address.

use std::borrow::Cow;
use std::cell::OnceCell;

use gimli::{AttributeValue, UnitOffset, UnitRef};
use object::{Object, ObjectSection};

use crate::dwarf::{self, Reader};
use crate::{Binary, Error, Symbol};

/// The name of all the stubs that lead from a binary into its libraries.
pub const PLT: &str = "(PLT)";

/// What compilers add to the names of the parts and copies that they make of a function.
const CLONE_SUFFIXES: [&str; 7] = [
    ".cold",
    ".part.",
    ".isra.",
    ".constprop.",
    ".lto_priv.",
    ".llvm.",
    ".localalias",
];
/// How many DWARF entries are followed to a function's definition. An instance refers to its
/// abstract origin, and that to its declaration.
const MAX_REFERENCES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub file: String,
    pub line: Option<u32>,
}

/// One function at an address. Inlining puts several there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The function's symbol, still mangled, or `None` where the binary is stripped.
    pub function: Option<String>,
    /// The line that it has reached: for all but the innermost, the call that was inlined.
    pub place: Option<Place>,
    /// The line at which the function is defined.
    pub definition: Option<Place>,
}

/// Looks up addresses in one binary, and parses its debug info as they lead to it. Addresses are
/// the file's own, before any load bias.
pub struct Symbolizer<'a> {
    binary: &'a Binary,
    symbols: OnceCell<Vec<Symbol<'a>>>,
    context: Option<addr2line::Context<Reader<'a>>>,
}

impl<'a> Symbolizer<'a> {
    /// Prepares the look-ups. Debug info that is damaged counts as none.
    pub fn new(binary: &'a Binary) -> Result<Self, Error> {
        let context = addr2line::Context::from_dwarf(dwarf::load(binary)?).ok();
        Ok(Self {
            binary,
            symbols: OnceCell::new(),
            context,
        })
    }

    /// Returns the functions at an address: the innermost first, and at least one. For a return
    /// address, ask for the byte before it, which lies within the call.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let mut frames = self.frames_in_debug_info(address).unwrap_or_default();
        if frames.is_empty() {
            frames.push(Frame {
                function: None,
                place: None,
                definition: None,
            });
        }
        // The symbol has the parameters of a static function too, and the public name of an alias.
        if let Some((symbol, outermost)) = self.symbol(address).zip(frames.last_mut()) {
            let name = String::from_utf8_lossy(symbol.name);
            let end = CLONE_SUFFIXES
                .iter()
                .filter_map(|suffix| name.find(suffix))
                .min();
            outermost.function = Some(name[..end.unwrap_or(name.len())].into());
        }
        if frames[0].function.is_none() && self.is_in_plt(address) {
            frames[0].function = Some(PLT.into());
        }
        frames
    }

    /// Returns the symbol of the function that holds `address`.
    pub fn symbol(&self, address: u64) -> Option<Symbol<'a>> {
        let symbols = self
            .symbols
            .get_or_init(|| self.binary.functions().unwrap_or_default());
        let before = &symbols[..symbols.partition_point(|symbol| symbol.address <= address)];
        let start = before.last()?.address;
        let aliases = &before[before.partition_point(|symbol| symbol.address < start)..];
        let size = aliases.iter().map(|symbol| symbol.size).max()?;
        // Assembly may give no size, but a stripped binary's few symbols say nothing of what
        // follows them.
        let holds = match size {
            0 => self
                .function_start(address)
                .map_or(!self.binary.is_stripped(), |found| found == start),
            _ => address - start < size,
        };
        holds.then(|| aliases[0])
    }

    /// Returns where the function that holds `address` begins, by the unwind tables, which even a
    /// stripped binary has.
    pub fn function_start(&self, address: u64) -> Option<u64> {
        let elf = self.binary.elf().ok()?;
        let section = |name| {
            elf.section_by_name(name)
                .and_then(|section| Some((section.address(), section.data().ok()?)))
        };
        dwarf::function_start(section(".eh_frame_hdr")?, section(".eh_frame")?, address)
    }

    fn is_in_plt(&self, address: u64) -> bool {
        let sections = self.binary.elf().into_iter().flat_map(|elf| {
            [".plt", ".plt.got", ".plt.sec"].map(|name| {
                elf.section_by_name(name)
                    .map(|section| (section.address(), section.size()))
            })
        });
        sections
            .flatten()
            .any(|(start, size)| address.wrapping_sub(start) < size)
    }

    fn frames_in_debug_info(&self, address: u64) -> Option<Vec<Frame>> {
        let context = self.context.as_ref()?;
        let unit = context.find_dwarf_and_unit(address).skip_all_loads();
        let mut found = context.find_frames(address).skip_all_loads().ok()?;
        let mut frames = Vec::new();
        while let Some(frame) = found.next().ok()? {
            frames.push(Frame {
                function: frame
                    .function
                    .and_then(|function| function.raw_name().ok().map(Cow::into_owned)),
                place: frame
                    .location
                    .and_then(|location| Some(Place::new(location.file?, location.line))),
                definition: unit
                    .zip(frame.dw_die_offset)
                    .and_then(|(unit, entry)| definition(unit, entry)),
            });
        }
        Some(frames)
    }
}

impl Place {
    fn new(file: &str, line: Option<u32>) -> Self {
        let mut parts = Vec::new();
        for part in file.split('/') {
            match part {
                "." => {}
                ".." if parts
                    .pop_if(|last: &mut &str| !matches!(*last, "" | ".."))
                    .is_some() => {}
                _ => parts.push(part),
            }
        }
        Self {
            file: parts.join("/"),
            line: line.filter(|line| *line > 0),
        }
    }
}

fn definition(unit: UnitRef<Reader>, mut offset: UnitOffset) -> Option<Place> {
    let mut file = None;
    let mut line = None;
    for _ in 0..MAX_REFERENCES {
        let entry = unit.entry(offset).ok()?;
        file = file.or(entry.attr_value(gimli::DW_AT_decl_file));
        line = line.or(entry
            .attr_value(gimli::DW_AT_decl_line)
            .and_then(|line| line.udata_value()));
        match entry
            .attr_value(gimli::DW_AT_abstract_origin)
            .or(entry.attr_value(gimli::DW_AT_specification))
        {
            Some(AttributeValue::UnitRef(next)) => offset = next,
            _ => break,
        }
    }
    let AttributeValue::FileIndex(index) = file? else {
        return None;
    };
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let text = |value| {
        unit.attr_string(value)
            .ok()
            .map(|text| text.to_string_lossy())
    };
    let folder = file
        .directory(header)
        .filter(|_| file.directory_index() != 0)
        .and_then(text);
    let parts = [
        unit.comp_dir.map(|folder| folder.to_string_lossy()),
        folder,
        text(file.path_name()),
    ];
    let path: std::path::PathBuf = parts.iter().flatten().map(|part| &**part).collect();
    Some(Place::new(
        &path.to_string_lossy(),
        line.and_then(|line| line.try_into().ok()),
    ))
}
