//! Gives a line of a running function its site, which has the function's name too.
//!
//! Finding a line and defining its site take a microsecond or so, and the same few lines come again
//! and again. So sites are cached by instruction. A code object is known there by a serial number
//! in its extra data, so that one at a freed one's address is never mistaken for it.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use lanescope_format::record::{Site, SiteId, SiteKind, Text};
use lanescope_knowledge::ownership::Owner;
use rustc_hash::FxHashMap;

use super::api::Object;
use super::layout::code_slot;
use super::stack::{self, OwnFrame};
use super::{Interpreter, field, qualified_names};
use crate::core::guard;
use crate::core::recorder::{self, PerProcess};

/// Past this many instructions the cache starts afresh.
const MAX_REMEMBERED: usize = 50_000;
/// The offset before the first instruction, which stands for the function's first line.
const BEFORE_START: i32 = -1;

/// The slot of a code object's extra data that holds its serial number.
static SERIAL_SLOT: OnceLock<isize> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Instruction {
    code_serial: usize,
    offset: i32,
}

/// Reserves the slot for serial numbers.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn prepare(interpreter: &Interpreter) {
    // SAFETY: the caller holds the GIL.
    if let slot @ 0.. = unsafe { (interpreter.api.request_code_slot)(None) } {
        let _ = SERIAL_SLOT.set(slot);
    }
}

/// Returns the site of the line that a frame has reached.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn reached(interpreter: &Interpreter, frame: OwnFrame) -> Option<SiteId> {
    let offset = frame.instruction_offset(interpreter);
    // SAFETY: the frame keeps its code object alive, and the caller holds the GIL.
    unsafe { at(interpreter, frame.code, offset) }
}

/// Returns the site of the first line of a frame's function.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn first(interpreter: &Interpreter, frame: OwnFrame) -> Option<SiteId> {
    // SAFETY: the frame keeps its code object alive, and the caller holds the GIL.
    unsafe { at(interpreter, frame.code, BEFORE_START) }
}

/// Returns the site of the line of the instruction that is `offset` bytes into `code`.
///
/// # Safety
/// `code` must be a live code object, and the caller must hold the GIL.
pub unsafe fn at(interpreter: &Interpreter, code: Object, offset: i32) -> Option<SiteId> {
    static SITES: PerProcess<Mutex<FxHashMap<Instruction, SiteId>>> = PerProcess::new();
    let instruction = Instruction {
        // SAFETY: `code` is a code object, and the caller holds the GIL.
        code_serial: unsafe { serial(interpreter, code) }?,
        offset,
    };
    let mut sites = guard::lock(SITES.get());
    if let Some(site) = sites.get(&instruction) {
        return Some(*site);
    }
    // SAFETY: `code` is a code object, and the caller holds the GIL.
    let site = unsafe { define(interpreter, code, offset) }?;
    if sites.len() == MAX_REMEMBERED {
        sites.clear();
    }
    sites.insert(instruction, site);
    Some(site)
}

/// # Safety
/// `code` must be a live code object, and the caller must hold the GIL.
unsafe fn serial(interpreter: &Interpreter, code: Object) -> Option<usize> {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    let slot = *SERIAL_SLOT.get()?;
    // SAFETY: `code` is a code object, and the caller holds the GIL.
    unsafe {
        match code_slot(code, interpreter.code_extra, slot) {
            0 => {
                let serial = NEXT.fetch_add(1, Relaxed);
                (interpreter.api.set_code_slot)(code, slot, serial);
                Some(serial)
            }
            serial => Some(serial),
        }
    }
}

/// # Safety
/// `code` must be a live code object, and the caller must hold the GIL.
#[cold]
unsafe fn define(interpreter: &Interpreter, code: Object, offset: i32) -> Option<SiteId> {
    let layout = interpreter.layout;
    // SAFETY: `code` is a code object, whose names are of `str`, and the caller holds the GIL.
    unsafe {
        let name = qualified_names::of(interpreter, code)
            .map_or_else(|| layout.text(field(code, layout.code.name)), Cow::from);
        let file = layout.text(field(code, layout.code.file));
        recorder::define(Site {
            file: Text(&file),
            line: stack::line_at(interpreter, code, offset),
            is_library: stack::owner_of(&file, &interpreter.standard_library) == Owner::Library,
            ..Site::named(SiteKind::Line, &name)
        })
    }
}
