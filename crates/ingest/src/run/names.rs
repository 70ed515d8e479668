//! `run.names`: the functions, files and lines behind a run's code addresses. They are looked up
//! while the binaries are at hand, and kept so that the run can be read without them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lanescope_format::record::Record;
use lanescope_format::record::code::{self, CodeAddress, Module, NAMES_FILE};
use lanescope_symbols::{Binary, Symbolizer};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::catalog::Recording;
use super::{definitions, replace_file};
use lanescope_model::text;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// Searching this many processes for addresses takes so long that it is worth noting in the run
/// that they have none.
const MANY_PROCESSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModuleKey {
    pub path: Vec<u8>,
    fingerprint: Vec<u8>,
}

impl From<Module<'_>> for ModuleKey {
    fn from(module: Module) -> Self {
        Self {
            path: module.path.0.into(),
            fingerprint: module.fingerprint.0.into(),
        }
    }
}

/// A file, as an index into the module's texts, and a line.
pub type Place = (u32, Option<u32>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FunctionAt {
    /// The function's symbol, as an index into the module's texts.
    pub function: u32,
    pub place: Option<Place>,
    pub definition: Option<Place>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ModuleNames {
    texts: Vec<String>,
    /// The functions at each address, the innermost inlined one first.
    frames: BTreeMap<u32, Vec<FunctionAt>>,
    /// The reason why some of the module's addresses have no names.
    pub obstacle: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Names {
    /// The total size of the lane files when they were last searched for addresses.
    lane_bytes: u64,
    modules: BTreeMap<ModuleKey, ModuleNames>,
    /// Whether there are names here that the file lacks.
    #[serde(skip)]
    pub is_unsaved: bool,
}

/// Looks up the addresses that the run in `folder` has no names for yet. If the folder cannot take
/// the result, that serves only this once.
pub fn update(folder: &Path, recordings: &[Recording]) -> Names {
    let mut names = Names::read(folder).unwrap_or_default();
    let lane_bytes = recordings.iter().map(|recording| recording.file_len).sum();
    if lane_bytes == names.lane_bytes
        && names
            .modules
            .values()
            .all(|module| module.obstacle.is_none())
    {
        return names;
    }
    let mut wanted = BTreeMap::new();
    // Whatever is unreadable is reported by the scan.
    recordings
        .iter()
        .for_each(|recording| _ = gather_addresses(recording, &mut wanted));
    let mut has_changed = std::mem::replace(&mut names.lane_bytes, lane_bytes) != lane_bytes;
    for (key, mut addresses) in wanted {
        let module = names.modules.entry(key.clone()).or_default();
        addresses.retain(|address| !module.frames.contains_key(address));
        if !addresses.is_empty() {
            module.obstacle = module.look_up(&key, addresses).err();
            has_changed |= module.obstacle.is_none();
            names.is_unsaved = true;
        }
    }
    if has_changed && (!names.modules.is_empty() || recordings.len() >= MANY_PROCESSES) {
        names.is_unsaved &= replace_file(folder, NAMES_FILE, &names).is_err();
    }
    names
}

fn gather_addresses(
    recording: &Recording,
    wanted: &mut BTreeMap<ModuleKey, BTreeSet<u32>>,
) -> io::Result<()> {
    let mut modules: FxHashMap<_, (ModuleKey, Vec<u32>)> = FxHashMap::default();
    definitions::each_record(recording, |record, _| {
        match record {
            Record::Module { id, module } => {
                _ = modules.entry(id).or_insert((module.into(), Vec::new()))
            }
            Record::CodeSite { addresses, .. } => {
                for CodeAddress { module, address } in code::unpack(addresses).unwrap_or_default() {
                    modules
                        .entry(module)
                        .and_modify(|(_, addresses)| addresses.push(address));
                }
            }
            _ => {}
        }
        Ok(())
    })?;
    modules
        .into_values()
        .for_each(|(key, addresses)| wanted.entry(key).or_default().extend(addresses));
    Ok(())
}

impl Names {
    pub fn missing_binaries(&self) -> Vec<PathBuf> {
        let missing = self
            .modules
            .iter()
            .filter(|(_, names)| names.obstacle.is_some());
        missing
            .map(|(module, _)| OsStr::from_bytes(&module.path).into())
            .collect()
    }

    pub fn module(&self, key: &ModuleKey) -> Option<&ModuleNames> {
        self.modules.get(key)
    }

    pub fn read(folder: &Path) -> Option<Self> {
        let file = File::open(Some(folder.join(NAMES_FILE)).filter(|path| path.is_file())?).ok()?;
        let mut bytes = Vec::new();
        zstd::Decoder::new(file)
            .ok()?
            .take(MAX_FILE_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}

impl ModuleNames {
    pub fn frames(&self, address: u32) -> Option<&[FunctionAt]> {
        self.frames
            .get(&address)
            .map(Vec::as_slice)
            .filter(|frames| !frames.is_empty())
    }

    pub fn text(&self, index: u32) -> &str {
        self.texts.get(index as usize).map_or("", String::as_str)
    }

    fn look_up(&mut self, key: &ModuleKey, addresses: BTreeSet<u32>) -> Result<(), String> {
        let path = Path::new(OsStr::from_bytes(&key.path));
        let binary = if path == code::VDSO {
            Binary::vdso()
        } else {
            Binary::open(path)
        };
        let binary = binary.map_err(|error| error.to_string())?;
        if binary
            .build_id()
            .map_or_else(|| code::stamp(path), Vec::from)
            != key.fingerprint
        {
            return Err("it has changed since the recording".into());
        }
        let symbolizer = Symbolizer::new(&binary).map_err(|error| error.to_string())?;
        let mut indices: FxHashMap<String, u32> = self.texts.iter().cloned().zip(0..).collect();
        let mut index_of = |text: String| {
            *indices.entry(text).or_insert_with_key(|text| {
                self.texts.push(text.clone());
                self.texts.len() as u32 - 1
            })
        };
        for address in addresses {
            let unnamed = || {
                key.label(
                    symbolizer
                        .function_start(address.into())
                        .unwrap_or(address.into()),
                )
            };
            let frames = symbolizer
                .frames(address.into())
                .into_iter()
                .map(|frame| FunctionAt {
                    function: index_of(frame.function.unwrap_or_else(unnamed)),
                    place: frame.place.map(|place| (index_of(place.file), place.line)),
                    definition: frame
                        .definition
                        .map(|place| (index_of(place.file), place.line)),
                });
            self.frames.insert(address, frames.collect());
        }
        Ok(())
    }
}

impl ModuleKey {
    /// Returns a name for code that has no symbol.
    pub fn label(&self, address: u64) -> String {
        let name = self
            .path
            .rsplit(|byte| *byte == b'/')
            .next()
            .unwrap_or_default();
        format!("{}+{address:#x}", text::from_bytes(name))
    }
}
