//! Makes a binary load the agent and carry a plan. It gains one segment at its end, with new copies
//! of its program headers, dynamic section and strings; nothing that it held moves.

use std::path::Path;

use lanescope_symbols::{Binary, Elf};
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{Dyn, ProgramHeader, SectionHeader};
use object::{Endianness, I64, U32, U64, pod};

use crate::code::Code;
use crate::planner::check_kind;
use crate::{PLAN_TAG, Plan, Refusal};

/// The agent's soname. A rewritten binary asks for that, so an agent that is loaded already will
/// do.
pub const AGENT_NAME: &str = "liblanescope-agent.so";
/// The folder beside the binary that holds the agent. Nothing else is in it, so the search for
/// other libraries finds what it did before.
pub const AGENT_FOLDER: &str = "lanescope.libs";

const PAGE: u64 = 4096;
const LITTLE: Endianness = Endianness::Little;

/// An entry of the dynamic section: a tag and its value.
type Entry = (i64, u64);

/// The new file, which is `head`, then zeros up to `tail_offset`, and then `tail`.
pub struct Rewritten {
    /// The original, with its headers changed.
    pub head: Vec<u8>,
    pub tail_offset: u64,
    pub tail: Vec<u8>,
}

fn damaged(what: &'static str) -> Refusal {
    Refusal::Unreadable(std::io::Error::other(format!("it is damaged ({what})")).into())
}

/// The dynamic section and its strings.
struct Dynamic {
    entries: Vec<Entry>,
    strings: Vec<u8>,
}

impl Dynamic {
    fn read(elf: &Elf) -> Result<Self, Refusal> {
        let headers = elf.elf_program_headers();
        let section = headers
            .iter()
            .find_map(|header| header.dynamic(LITTLE, elf.data()).transpose());
        let entries = section
            .ok_or(Refusal::Static)??
            .iter()
            .map(|entry| (entry.d_tag(LITTLE), entry.d_val(LITTLE)));
        let mut this = Self {
            entries: entries
                .take_while(|entry| entry.0 != elf::DT_NULL)
                .collect(),
            strings: Vec::new(),
        };
        let (start, len) = this
            .get(elf::DT_STRTAB)
            .zip(this.get(elf::DT_STRSZ))
            .ok_or(damaged("no strings"))?;
        this.strings = Code::new(elf)?
            .bytes(start..start.saturating_add(len))
            .ok_or(damaged("cut strings"))?
            .into();

        let loader = headers
            .iter()
            .find_map(|header| header.interpreter(LITTLE, elf.data()).ok().flatten());
        let is_program = this
            .get(elf::DT_FLAGS_1)
            .is_some_and(|flags| flags & u64::from(elf::DF_1_PIE) != 0);
        if this.get(PLAN_TAG as i64).is_some() {
            Err(Refusal::Instrumented)
        } else if is_program && loader.is_none() {
            Err(Refusal::Static)
        } else if loader.is_some_and(|path| path.windows(4).any(|part| part == b"musl")) {
            Err(Refusal::OtherLibc)
        } else {
            Ok(this)
        }
    }

    fn get(&self, tag: i64) -> Option<u64> {
        self.entries
            .iter()
            .find(|entry| entry.0 == tag)
            .map(|entry| entry.1)
    }

    fn set(&mut self, tag: i64, value: u64) {
        match self.entries.iter_mut().find(|entry| entry.0 == tag) {
            Some(entry) => entry.1 = value,
            None => self.entries.push((tag, value)),
        }
    }

    fn string(&self, offset: u64) -> &[u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        rest.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    fn add_string(&mut self, text: &[u8]) -> u64 {
        self.strings.extend(text.iter().chain(&[0]));
        (self.strings.len() - text.len() - 1) as u64
    }

    fn need_agent(&mut self) {
        // The agent goes ahead of the C library, whose functions it wraps, but behind a sanitizer,
        // which must be first.
        let is_libc = |(tag, name): &Entry| {
            *tag == elf::DT_NEEDED && self.string(*name).starts_with(b"libc.so")
        };
        let place = self
            .entries
            .iter()
            .position(is_libc)
            .unwrap_or(self.entries.len());
        let name = self.add_string(AGENT_NAME.as_bytes());
        self.entries.insert(place, (elf::DT_NEEDED, name));

        // To add a RUNPATH would switch off every RPATH that applies now.
        let tag = if self.get(elf::DT_RUNPATH).is_some() {
            elf::DT_RUNPATH
        } else {
            elf::DT_RPATH
        };
        let own = self
            .get(tag)
            .map(|path| self.string(path))
            .filter(|path| !path.is_empty());
        let ours = format!("$ORIGIN/{AGENT_FOLDER}");
        let path = Vec::from_iter(own.into_iter().chain([ours.as_bytes()])).join(&b':');
        let path = self.add_string(&path);
        self.set(tag, path);
    }
}

/// Says whether the binary can be rewritten at all.
pub fn check(binary: &Binary, path: &Path) -> Result<(), Refusal> {
    let elf = binary.elf()?;
    check_kind(&elf, path)?;
    Dynamic::read(&elf).map(drop)
}

pub fn rewrite(binary: &Binary, plan: &Plan) -> Result<Rewritten, Refusal> {
    let elf = binary.elf()?;
    let mut dynamic = Dynamic::read(&elf)?;
    let mut headers = elf.elf_program_headers().to_vec();
    let loads = || {
        headers
            .iter()
            .filter(|header| header.p_type(LITTLE) == elf::PT_LOAD)
    };
    let base = loads()
        .next()
        .map(|first| first.p_vaddr(LITTLE).wrapping_sub(first.p_offset(LITTLE)));
    let end = loads()
        .map(|header| {
            header
                .p_vaddr(LITTLE)
                .saturating_add(header.p_memsz(LITTLE))
        })
        .max();
    let span = end
        .zip(base)
        .and_then(|(end, base)| end.checked_sub(base))
        .filter(|span| *span < 1 << 47);
    let (base, span) = base.zip(span).ok_or(damaged("impossible segments"))?;
    // Before 5.18, Linux takes the program headers to lie as far into memory as they do into the
    // file.
    let tail_offset = span.max(binary.bytes().len() as u64).next_multiple_of(PAGE);

    dynamic.need_agent();
    dynamic.set(PLAN_TAG as i64, 0);
    let plan = plan.encode();
    let mut next = tail_offset;
    let [of_headers, of_entries, of_strings, of_plan] = [
        (headers.len() + 1) * size_of::<ProgramHeader64<Endianness>>(),
        (dynamic.entries.len() + 1) * size_of::<Dyn64<Endianness>>(),
        dynamic.strings.len(),
        plan.len(),
    ]
    .map(|len| {
        next += len as u64;
        Part {
            offset: next - len as u64,
            address: base + next - len as u64,
            len: len as u64,
        }
    });
    let old_strings = dynamic.get(elf::DT_STRTAB);
    dynamic.set(elf::DT_STRTAB, of_strings.address);
    dynamic.set(elf::DT_STRSZ, of_strings.len);
    dynamic.set(PLAN_TAG as i64, of_plan.address);

    let last_load = headers
        .iter()
        .rposition(|header| header.p_type(LITTLE) == elf::PT_LOAD)
        .unwrap_or(0);
    let mut load = headers[last_load];
    load.p_flags = U32::new(LITTLE, elf::PF_R | elf::PF_W);
    load.p_align = U64::new(LITTLE, PAGE);
    Part {
        len: next - tail_offset,
        ..of_headers
    }
    .place_segment(&mut load);
    headers.insert(last_load + 1, load);
    for header in &mut headers {
        match header.p_type(LITTLE) {
            elf::PT_PHDR => of_headers.place_segment(header),
            elf::PT_DYNAMIC => of_entries.place_segment(header),
            _ => {}
        }
    }

    let mut head = binary.bytes().to_vec();
    let (file, _) = pod::from_bytes_mut::<FileHeader64<Endianness>>(&mut head)
        .map_err(|()| damaged("header"))?;
    file.e_phoff.set(LITTLE, tail_offset);
    file.e_phnum.set(
        LITTLE,
        u16::try_from(headers.len()).map_err(|_| damaged("too many segments"))?,
    );
    let table = file.e_shoff.get(LITTLE) as usize;
    let table = head.get_mut(table..).unwrap_or_default();
    let sections = pod::slice_from_bytes_mut::<SectionHeader64<Endianness>>(
        table,
        elf.elf_section_table().len(),
    );
    for section in sections.map_err(|()| damaged("sections"))?.0 {
        match section.sh_type(LITTLE) {
            elf::SHT_DYNAMIC => of_entries.place_section(section),
            elf::SHT_STRTAB if Some(section.sh_addr(LITTLE)) == old_strings => {
                of_strings.place_section(section)
            }
            _ => {}
        }
    }

    let entries = dynamic.entries.iter().chain(&[(elf::DT_NULL, 0)]);
    let entries: Vec<_> = entries
        .map(|(tag, value)| Dyn64 {
            d_tag: I64::new(LITTLE, *tag),
            d_val: U64::new(LITTLE, *value),
        })
        .collect();
    let tail = [
        pod::bytes_of_slice(&headers),
        pod::bytes_of_slice(&entries),
        &dynamic.strings,
        &plan,
    ]
    .concat();
    Ok(Rewritten {
        head,
        tail_offset,
        tail,
    })
}

/// A part of the new segment.
#[derive(Clone, Copy)]
struct Part {
    offset: u64,
    address: u64,
    len: u64,
}

impl Part {
    fn fields(self) -> [U64<Endianness>; 3] {
        [self.offset, self.address, self.len].map(|value| U64::new(LITTLE, value))
    }

    fn place_segment(self, header: &mut ProgramHeader64<Endianness>) {
        [header.p_offset, header.p_vaddr, header.p_filesz] = self.fields();
        header.p_paddr = header.p_vaddr;
        header.p_memsz = header.p_filesz;
    }

    fn place_section(self, header: &mut SectionHeader64<Endianness>) {
        [header.sh_offset, header.sh_addr, header.sh_size] = self.fields();
    }
}
