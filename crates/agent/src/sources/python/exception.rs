//! Records the exception that ends the program.
//!
//! It is read from the interpreter's structures. Calling `str` on it would run the program's code.
//! Runs are shared and a message may quote the program's data, so only that of a device's allocator
//! is kept.

use lanescope_format::record::{Record, Text};
use lanescope_knowledge::ownership::Owner;

use super::api::Object;
use super::{Interpreter, field, lines, stack};
use crate::core::recorder::Thread;

/// PyTorch gives the size of the request and of the free memory within this many characters.
const MAX_MESSAGE_CHARACTERS: usize = 200;

/// Handles the audit event that precedes the printing of an uncaught exception. The interpreter
/// raises none for `SystemExit`.
///
/// # Safety
/// The caller must hold the GIL, and `arguments` must be the tuple of the event `sys.excepthook`.
pub unsafe fn record(interpreter: &Interpreter, arguments: Object) -> Option<()> {
    // C code may print an exception and carry on, but then some Python frame has called it.
    if stack::own_frames(interpreter).next().is_some() {
        return None;
    }
    let api = interpreter.api;
    // SAFETY: the caller holds the GIL, the tuple keeps its items alive, and each type is checked.
    unsafe {
        let mut items = interpreter.items(arguments).skip(2);
        let (exception, traceback) = items.next().zip(items.next())?;
        api.is_instance(exception, *(api.base_exception_type as *const usize))
            .then_some(())?;
        let location = place_to_blame(interpreter, traceback)
            .and_then(|place| lines::at(interpreter, place.code, place.offset));
        let name = interpreter.type_name(exception);
        let message = Some(message(interpreter, exception))
            .filter(|message| is_out_of_memory(name, message))
            .unwrap_or_default();
        Thread::current().write(Record::Exception {
            name: Text(name),
            message: message.as_str().into(),
            location,
        });
    }
    Some(())
}

/// Whether the exception is an allocator's, such as PyTorch's "CUDA out of memory. Tried to
/// allocate…". CPython's own `MemoryError` has no message, so one that has is the program's.
fn is_out_of_memory(class: &[u8], message: &str) -> bool {
    class.ends_with(b"OutOfMemoryError") && message.contains(" out of memory. ")
}

/// An instruction that the exception passed.
#[derive(Clone, Copy)]
struct Place {
    code: Object,
    offset: i32,
}

/// Returns the innermost place of the traceback among those most worth blaming.
///
/// # Safety
/// The caller must hold the GIL, and `traceback` must be a live object.
unsafe fn place_to_blame(interpreter: &Interpreter, mut traceback: Object) -> Option<Place> {
    let Interpreter { api, layout, .. } = interpreter;
    let mut best: Option<(Place, Owner)> = None;
    // SAFETY: a traceback keeps its frame alive, and that its code object. The list has no cycle.
    unsafe {
        while !traceback.is_null() && api.has_type(traceback, api.traceback_type) {
            let mut frame: Object = field(traceback, layout.exception.traceback_frame);
            if let Some(offset) = layout.frame.in_frame_object {
                frame = field(frame, offset);
            }
            let place = Place {
                code: interpreter.reference(frame, layout.frame.code),
                offset: field(traceback, layout.exception.traceback_offset),
            };
            let owner = stack::cached_owner(interpreter, place.code);
            if best.is_none_or(|(_, best)| owner >= best) {
                best = Some((place, owner));
            }
            traceback = field(traceback, layout.exception.traceback_next);
        }
    }
    best.map(|(place, _)| place)
}

/// Returns the start of the first line of those arguments of the exception that are text.
///
/// # Safety
/// The caller must hold the GIL, and `exception` must be a live exception.
unsafe fn message(interpreter: &Interpreter, exception: Object) -> String {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: an exception's arguments are null or a tuple, and each item's type is checked.
    let texts: Vec<_> = unsafe {
        let arguments: Object = field(exception, layout.exception.arguments);
        let arguments = Some(arguments).filter(|arguments| !arguments.is_null());
        let items = arguments
            .into_iter()
            .flat_map(|tuple| interpreter.items(tuple));
        let texts = items.filter(|item| api.is_text(*item));
        texts.map(|text| layout.text(text)).collect()
    };
    let joined = texts.join(&b", "[..]);
    let whole = String::from_utf8_lossy(&joined);
    let first_line = whole.trim_start().lines().next().unwrap_or_default();
    first_line.chars().take(MAX_MESSAGE_CHARACTERS).collect()
}
