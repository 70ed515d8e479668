//! Makes the environment for a program that is about to start: the one that was asked for, with the
//! agent's variables put back if they were cleared. It uses no heap, since it may run in a `vfork`
//! child.

use std::ffi::{CStr, c_char};
use std::ptr;

use lanescope_format::settings;
use lanescope_format::settings::environment::{PRELOAD, Variable};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::core::os::{self, Strings};

const MAX_VARIABLES: usize = 10;
/// This much stack is enough for an ordinary environment. A larger one is mapped, and a `vfork`
/// child leaves that mapping behind in its parent.
const STACK_WORDS: usize = 384;

fn value_of<'a>(entry: &'a CStr, name: &str) -> Option<&'a [u8]> {
    entry
        .to_bytes()
        .strip_prefix(name.as_bytes())?
        .strip_prefix(b"=")
}

/// # Safety
/// `list` must be null or a valid [`Strings`], and must not change while it is in use.
pub unsafe fn lookup<'a>(list: Strings, name: &str) -> Option<&'a [u8]> {
    // SAFETY: the list is valid, and does not change meanwhile.
    unsafe { os::strings(list) }.find_map(|entry| value_of(entry, name))
}

/// Calls `start` with the mended environment. If `preload` is false, the agent is taken out of it
/// instead.
///
/// # Safety
/// `list` must be null or a valid [`Strings`], and must not change while it is in use.
#[inline(never)]
pub unsafe fn with_mended<T>(
    variables: &[Variable],
    list: Strings,
    preload: bool,
    start: impl FnOnce(Strings) -> T,
) -> T {
    debug_assert!(variables.len() <= MAX_VARIABLES);
    // A recording inside this one has set the variables for its own agent, and a process can have
    // only one.
    let is_taken_over = |variable: &Variable| {
        // SAFETY: the list is valid for the whole of this call.
        let present = || unsafe { lookup(list, variable.name) }.unwrap_or_default();
        variable.name == settings::VARIABLE && !present().is_empty() && present() != variable.value
    };
    if preload && variables.iter().any(is_taken_over) {
        return start(list);
    }
    let mut changes = [None; MAX_VARIABLES];
    for (change, variable) in changes.iter_mut().zip(variables) {
        // SAFETY: the list is valid for the whole of this call.
        let present = unsafe { lookup(list, variable.name) };
        let parts = match (preload, variable.name) {
            (true, _) => variable.mend(present),
            (false, PRELOAD) => present.and_then(|list| variable.remove_from(list)),
            (false, _) => None,
        };
        *change = parts.map(|[a, b, c]| {
            (
                variable.name,
                [variable.name.as_bytes(), b"=", a, b, c, b"\0"],
            )
        });
    }
    let changes = changes.iter().flatten();
    if changes.clone().next().is_none() {
        return start(list);
    }
    // SAFETY: the list is valid for the whole of this call.
    let kept = unsafe { os::strings(list) }.filter(|entry| {
        changes
            .clone()
            .all(|(name, _)| value_of(entry, name).is_none())
    });
    let pointers = kept.clone().count() + changes.clone().count() + 1;
    let text_bytes: usize = changes
        .clone()
        .flat_map(|(_, parts)| parts)
        .map(|part| part.len())
        .sum();

    with_scratch(
        pointers + text_bytes.div_ceil(size_of::<usize>()),
        |scratch| {
            let Some(table) = scratch else {
                return start(list);
            };
            // SAFETY: the scratch is zeroed, and holds the pointers and then the texts, as measured
            // above.
            unsafe {
                let mut text = table.add(pointers).cast::<u8>();
                let written = changes.clone().map(|(_, parts)| {
                    let entry = text.cast_const().cast();
                    for part in parts {
                        text.copy_from_nonoverlapping(part.as_ptr(), part.len());
                        text = text.add(part.len());
                    }
                    entry
                });
                kept.map(CStr::as_ptr)
                    .chain(written)
                    .enumerate()
                    .for_each(|(index, entry)| table.add(index).write(entry));
            }
            start(table)
        },
    )
}

/// Gives `work` this many zeroed words, or `None` if there is no memory.
#[inline(never)]
fn with_scratch<T>(words: usize, work: impl FnOnce(Option<*mut *const c_char>) -> T) -> T {
    if words <= STACK_WORDS {
        return work(Some([ptr::null(); STACK_WORDS].as_mut_ptr()));
    }
    let bytes = words * size_of::<usize>();
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and only `work` uses it before it is undone.
    unsafe {
        let mapping =
            mm::mmap_anonymous(ptr::null_mut(), bytes, protection, MapFlags::PRIVATE).ok();
        let result = work(mapping.map(|address| address.cast()));
        let _ = mapping.map(|address| mm::munmap(address, bytes));
        result
    }
}
