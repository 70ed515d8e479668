//! The bytes of the Open Trace Format 2, for the importer and the export: its uncompressed,
//! little-endian form, with a file for each location.
//!
//! An archive `NAME` is an [`Anchor`] in `NAME.otf2`, the global [`Definition`]s in `NAME.def`, and
//! for location N its [`Event`]s in `NAME/N.evt` and its [`LocalDefinition`]s in `NAME/N.def`.

#![forbid(unsafe_code)]

mod anchor;
mod chunks;
pub mod codes;
mod definitions;
mod events;
mod field;
pub mod meaning;
mod record;

pub use self::anchor::{Anchor, BadAnchor, Paths};
pub use self::chunks::{DefinitionWriter, Entry, EventWriter, Reader};
pub use self::definitions::{Definition, LocalDefinition};
pub use self::events::{Attributes, Event, Reading};
pub use self::field::{Few, Fixed, IdMap, Value, Wide};
pub use self::record::{Record, Unread};

/// The first bytes of every file and every chunk. The second says that numbers are little-endian.
pub const FILE_START: [u8; 2] = [0x03, 0x42];
/// What stands for a missing reference, rank or tag.
pub const UNDEFINED: u32 = u32::MAX;
/// What stands for a missing size, offset or count.
pub const UNDEFINED_64: u64 = u64::MAX;
