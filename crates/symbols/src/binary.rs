//! An ELF file, with the separate debug file that goes with it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, SymbolKind, elf};

use crate::dwarf::Inflated;

const DEBUG_ROOT: &str = "/usr/lib/debug";

pub type Elf<'a> = ElfFile64<'a, Endianness>;

/// Why a binary cannot be read. Each message completes "cannot read PATH: ".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is no ELF file")]
    NotElf,
    #[error("it is a 32-bit binary")]
    Narrow,
    #[error("it is damaged ({0})")]
    Damaged(#[from] object::Error),
}

pub struct Binary {
    bytes: Mmap,
    debug_file: Option<Mmap>,
    /// The debug info that `dwz` found in common among several binaries.
    shared_debug_file: Option<Mmap>,
    /// The decompressed sections of the file that has the DWARF, and those of the shared one.
    pub(crate) inflated: [Inflated; 2],
}

/// A function's symbol. Addresses are the file's own, before any load bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol<'a> {
    pub address: u64,
    /// The function's size in bytes, or 0 if that is unknown.
    pub size: u64,
    pub name: &'a [u8],
    pub is_global: bool,
}

fn map(path: &Path) -> Result<Mmap, Error> {
    if !path.metadata()?.is_file() {
        return Err(Error::NotElf);
    }
    // SAFETY: like the loader, this trusts that nobody cuts a binary short while it is in use.
    let bytes = unsafe { Mmap::map(&File::open(path)?)? };
    match bytes[..] {
        [0x7f, b'E', b'L', b'F', 1, ..] => Err(Error::Narrow),
        [0x7f, b'E', b'L', b'F', ..] => Ok(Elf::parse(&bytes[..]).map(drop).map(|()| bytes)?),
        _ => Err(Error::NotElf),
    }
}

/// Lists the folders in the RPATH and RUNPATH of a binary, with a leading `$ORIGIN` filled in.
pub fn library_folders(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let bytes = map(path)?;
    let table = Elf::parse(&bytes[..])?.elf_dynamic_table()?;
    let mut origin = path.canonicalize()?;
    origin.pop();
    let expand = |folder: PathBuf| {
        let below_origin = ["$ORIGIN", "${ORIGIN}"]
            .into_iter()
            .find_map(|word| folder.strip_prefix(word).ok());
        below_origin.map(|rest| origin.join(rest)).unwrap_or(folder)
    };
    Ok(table
        .iter()
        .filter(|entry| matches!(entry.tag, elf::DT_RPATH | elf::DT_RUNPATH))
        .filter_map(|entry| table.string(entry).ok())
        .flat_map(|list| std::env::split_paths(OsStr::from_bytes(list)))
        .map(expand)
        .collect())
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let bytes = map(path)?;
        let (debug_path, debug_file) = find_debug_file(path, &Elf::parse(&bytes[..])?).unzip();
        let debug_elf = Elf::parse(&debug_file.as_ref().unwrap_or(&bytes)[..])?;
        let shared_debug_file =
            find_shared_debug_file(debug_path.as_deref().unwrap_or(path), &debug_elf);
        Ok(Self {
            bytes,
            debug_file,
            shared_debug_file,
            inflated: Default::default(),
        })
    }

    /// Returns the library that this machine's kernel lends to every process.
    pub fn vdso() -> Result<Self, Error> {
        // SAFETY: the kernel maps the whole file there, and its section headers come last.
        let image = unsafe {
            let start = libc::getauxval(libc::AT_SYSINFO_EHDR) as *const libc::Elf64_Ehdr;
            let header = start.as_ref().ok_or(Error::NotElf)?;
            let len = header.e_shoff as usize
                + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
            std::slice::from_raw_parts(start.cast(), len)
        };
        Self::from_bytes(image)
    }

    /// Copies a file that is in memory.
    pub fn from_bytes(image: &[u8]) -> Result<Self, Error> {
        Elf::parse(image)?;
        let mut bytes = memmap2::MmapMut::map_anon(image.len())?;
        bytes.copy_from_slice(image);
        let bytes = bytes.make_read_only()?;
        Ok(Self {
            bytes,
            debug_file: None,
            shared_debug_file: None,
            inflated: Default::default(),
        })
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf().ok()?.build_id().ok()?
    }

    pub(crate) fn shared_debug_elf(&self) -> Option<Elf<'_>> {
        Elf::parse(&self.shared_debug_file.as_ref()?[..]).ok()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn elf(&self) -> Result<Elf<'_>, Error> {
        Ok(Elf::parse(&self.bytes[..])?)
    }

    /// Returns the file that has the symbol table and the DWARF: the debug file, or else the binary
    /// itself.
    pub(crate) fn debug_elf(&self) -> Result<Elf<'_>, Error> {
        Ok(Elf::parse(
            &self.debug_file.as_ref().unwrap_or(&self.bytes)[..],
        )?)
    }

    /// Whether only the exported functions have names.
    pub fn is_stripped(&self) -> bool {
        [self.elf(), self.debug_elf()]
            .iter()
            .flatten()
            .all(|elf| elf.symbol_table().is_none())
    }

    /// Returns the functions' symbols in order of address. Of several names for one function, the
    /// one that its author would know comes first.
    pub fn functions(&self) -> Result<Vec<Symbol<'_>>, Error> {
        let own = self.elf()?;
        let debug = self.debug_elf()?;
        let table = if debug.symbol_table().is_some() {
            &debug
        } else {
            &own
        };
        let defined = table
            .symbols()
            .chain(own.dynamic_symbols())
            .filter(|symbol| {
                symbol.kind() == SymbolKind::Text
                    && symbol.section_index().is_some()
                    && symbol.address() != 0
            });
        let mut symbols: Vec<_> = defined
            .filter_map(|symbol| {
                // A table may add the version to a name.
                let name = symbol
                    .name_bytes()
                    .ok()?
                    .split(|byte| *byte == b'@')
                    .next()?;
                Some(Symbol {
                    address: symbol.address(),
                    size: symbol.size(),
                    name,
                    is_global: symbol.is_global(),
                })
            })
            .collect();
        let underscores = |name: &[u8]| name.iter().take_while(|byte| **byte == b'_').count();
        symbols.sort_unstable_by_key(|symbol| {
            (
                symbol.address,
                underscores(symbol.name),
                !symbol.is_global,
                symbol.name.len(),
                symbol.name,
            )
        });
        symbols.dedup_by_key(|symbol| (symbol.address, symbol.name));
        Ok(symbols)
    }
}

fn path_by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{rest}.debug").into())
}

fn has_build_id(bytes: &[u8], id: &[u8]) -> bool {
    Elf::parse(bytes).is_ok_and(|elf| elf.build_id() == Ok(Some(id)))
}

fn find_shared_debug_file(path: &Path, elf: &Elf) -> Option<Mmap> {
    let (name, id) = elf.gnu_debugaltlink().ok()??;
    let by_name = path
        .canonicalize()
        .ok()?
        .with_file_name(std::ffi::OsStr::from_bytes(name));
    let places = [Some(by_name), path_by_build_id(id)].into_iter().flatten();
    places
        .filter_map(|other| map(&other).ok())
        .find(|bytes| has_build_id(bytes, id))
}

/// Looks for the debug file where gdb does: by build id, and then by the name that `.gnu_debuglink`
/// gives.
fn find_debug_file(path: &Path, elf: &Elf) -> Option<(PathBuf, Mmap)> {
    let build_id = elf.build_id().ok().flatten();
    let by_id = build_id.and_then(path_by_build_id);
    let link = elf.gnu_debuglink().ok().flatten();
    let path = path.canonicalize().ok()?;
    let folder = path.parent()?;
    let folders = [
        folder.into(),
        folder.join(".debug"),
        Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?),
    ];
    let by_link = folders
        .into_iter()
        .filter_map(|folder: PathBuf| Some(folder.join(std::ffi::OsStr::from_bytes(link?.0))));
    let belongs = |bytes: &Mmap| match build_id {
        Some(id) => has_build_id(bytes, id),
        None => link.is_some_and(|(_, checksum)| crc32fast::hash(bytes) == checksum),
    };
    by_id
        .into_iter()
        .chain(by_link)
        .filter(|other| *other != path)
        .filter_map(|other| map(&other).ok().map(|bytes| (other, bytes)))
        .find(|(_, bytes)| belongs(bytes))
}
