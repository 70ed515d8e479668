//! Native code, known by its place in a binary. The agent reads no debug info: such places get
//! their names, files and lines when the run ends.

use std::os::unix::fs::MetadataExt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::record::Text;

/// The file of a run that keeps the names, files and lines of native code.
pub const NAMES_FILE: &str = "run.names";
/// The path of the code that the kernel lends to every process.
pub const VDSO: &str = "[vdso]";

/// Numbers a [`Module`] within one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ModuleId(pub u16);

/// An executable or library that the process has loaded, however often and wherever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Module<'a> {
    #[serde(borrow)]
    pub path: Text<'a>,
    /// Tells the file from a later one at the same path. It is the build id, or else the file's
    /// [`stamp`].
    pub fingerprint: Text<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CodeAddress {
    pub module: ModuleId,
    /// The address as the module's file has it, before the load bias. For a caller, it is the
    /// address of a byte within the call instruction.
    pub address: u32,
}

/// Encodes a file's size and time of change, as a fingerprint for one with no build id.
pub fn stamp(path: &std::path::Path) -> Vec<u8> {
    let numbers = path
        .metadata()
        .map(|file| [file.size() as i64, file.mtime(), file.mtime_nsec()]);
    numbers
        .iter()
        .flatten()
        .flat_map(|number| number.to_le_bytes())
        .collect()
}

/// Encodes a list as bytes. A record borrows all that it holds, so this is how it carries a list.
pub fn pack<T: Serialize>(items: &[T]) -> Vec<u8> {
    postcard::to_stdvec(items).unwrap_or_default()
}

/// Does what [`pack`] does, without the heap. A list that does not fit gives no bytes.
pub fn pack_into<'a, T: Serialize>(items: &[T], room: &'a mut [u8]) -> &'a [u8] {
    postcard::to_slice(items, room).unwrap_or_default()
}

pub fn unpack<T: DeserializeOwned>(bytes: Text) -> Option<Vec<T>> {
    postcard::from_bytes(bytes.0).ok()
}
