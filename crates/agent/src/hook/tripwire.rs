//! A tripwire is a wrapper that tells the agent when the program calls a function, and then passes
//! the call on.
//!
//! Programs load many libraries, and look up many functions, that they never use. So what cannot be
//! recorded is reported by a tripwire when it is called, and not before.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::exports::Interposer;
use crate::core::guard;
use crate::hook::objects::Object;

/// Runs before each call of the function, and is given its name.
pub type OnCall = fn(&str);

const MAX_TRIPWIRES: usize = 96;

struct Tripwire {
    original: usize,
    name: Box<str>,
    on_call: OnCall,
}

macro_rules! wrappers {
    ($($index:literal)*) => { [$(wrapper::<$index> as Function),*] };
}

/// C has no closures, so each tripwire needs a function of its own.
static WRAPPERS: [Function; MAX_TRIPWIRES] = wrappers!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
    32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
    64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95
);

static TRIPWIRES: [OnceLock<Tripwire>; MAX_TRIPWIRES] = [const { OnceLock::new() }; _];

macro_rules! define_wrapper {
    ($($argument:ident)*) => {
        /// Any function of integers and pointers can be called as this one. It ignores the
        /// arguments that it does not take.
        type Function = unsafe extern "C-unwind" fn($($argument: usize),*) -> usize;

        /// # Safety
        /// The arguments must be valid for the function that this tripwire is on.
        unsafe extern "C-unwind" fn wrapper<const INDEX: usize>($($argument: usize),*) -> usize {
            // SAFETY: this is the program's own call, passed on.
            unsafe { trip(INDEX)($($argument),*) }
        }
    };
}
define_wrapper!(a b c d e f g h i j k l m n);

/// Tells the tripwire's owner of a call, and returns the function to pass it on to.
#[inline(never)]
fn trip(index: usize) -> Function {
    let tripwire = TRIPWIRES[index].wait();
    guard::run((), || (tripwire.on_call)(&tripwire.name));
    // SAFETY: the address is that of a function, as the caller of `in_place_of` promised.
    unsafe { std::mem::transmute::<usize, Function>(tripwire.original) }
}

/// Returns the function to give the program in the place of `original`. If no tripwire is left,
/// that is `original` itself, and `on_call` runs at once, since a call could no longer be noticed.
///
/// # Safety
/// `original` must take at most 14 arguments, and they and its result must be integers or pointers.
pub unsafe fn in_place_of(original: *const (), name: &str, on_call: OnCall) -> *const () {
    let new = || Tripwire {
        original: original.addr(),
        name: name.into(),
        on_call,
    };
    let is_its_own = |slot: &OnceLock<Tripwire>| {
        let tripwire = slot.get_or_init(new);
        tripwire.original == original.addr() && *tripwire.name == *name
    };
    match TRIPWIRES.iter().position(is_its_own) {
        Some(index) => WRAPPERS[index] as *const (),
        None => {
            on_call(name);
            original
        }
    }
}

/// Returns the function that a tripwire leads to. Any other address is returned as it is.
pub fn original_of(address: *const ()) -> *const () {
    let index = WRAPPERS
        .iter()
        .position(|wrapper| *wrapper as *const () == address);
    index
        .and_then(|index| TRIPWIRES[index].get())
        .map_or(address, |tripwire| tripwire.original as *const ())
}

/// Puts a tripwire on each of these functions that the library exports. A second call changes
/// nothing.
///
/// # Safety
/// Each function must be one that [`in_place_of`] can take.
pub unsafe fn on_exports<'a>(
    library: &Object,
    names: impl IntoIterator<Item = &'a CStr>,
    on_call: OnCall,
) {
    let mut interposer = None;
    for name in names {
        if let Some(original) = library.own_export(name) {
            let interposer = interposer.get_or_insert_with(|| Interposer::of(library));
            // SAFETY: the function takes and returns only words, so the tripwire passes its calls
            // on unchanged.
            unsafe {
                interposer.redirect(
                    name,
                    in_place_of(original, &name.to_string_lossy(), on_call),
                )
            };
        }
    }
    interposer.map(Interposer::finish);
}
