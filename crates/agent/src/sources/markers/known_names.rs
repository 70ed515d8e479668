//! Sites for the first names that native code pushes. A range of such a name costs no more than a
//! call: one word at each end.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use lanescope_format::record::{Marker, Site, SiteId, SiteKind, Text};
use rustc_hash::FxHashMap;

use crate::core::recorder::{self, PerProcess, Thread};

/// The most names that get a site. A program may put a step's number in each name, and the later
/// ones then travel in their records.
const MAX_NAMES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;

struct Known {
    name: Box<CStr>,
    generation: u32,
    site: SiteId,
}

/// A cache of the name that was last found at each address, which is mostly the address of a
/// literal. Entries are never freed.
static HINTS: [AtomicPtr<Known>; 512] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
static ALL: PerProcess<Mutex<FxHashMap<&'static CStr, &'static Known>>> = PerProcess::new();

#[inline(always)]
fn hint_for(name: *const c_char) -> &'static AtomicPtr<Known> {
    &HINTS[(name.addr() ^ name.addr() >> 9) % HINTS.len()]
}

/// Returns the site of a name that was last seen at this address. This is the fast path, which
/// cannot panic and leaves `errno` alone.
///
/// # Safety
/// `name` must be a C string.
#[inline(always)]
pub unsafe fn recall(name: *const c_char) -> Option<SiteId> {
    // SAFETY: a hint is null or a leaked entry, and both names are C strings.
    unsafe {
        let known = hint_for(name).load(Acquire).as_ref()?;
        (known.generation == recorder::generation() && libc::strcmp(known.name.as_ptr(), name) == 0)
            .then_some(known.site)
    }
}

/// Gives a name a site, if it qualifies for one. This waits for no lock, since a signal handler may
/// have interrupted the holder.
pub fn learn(name: &CStr) -> Option<SiteId> {
    let is_fit = name.count_bytes() <= MAX_NAME_BYTES
        && !Thread::current().is_interrupted()
        && crate::sources::causal::board().is_none()
        && super::is_kept(&Marker {
            name: Text(name.to_bytes()),
            ..Marker::default()
        });
    let mut all = is_fit.then(|| ALL.get().try_lock().ok())??;
    let known = match all.get(name) {
        Some(known) => *known,
        None if all.len() == MAX_NAMES => return None,
        None => {
            let site = recorder::define(Site::named(SiteKind::Range, name.to_bytes()))?;
            let known = &*Box::leak(Box::new(Known {
                name: name.into(),
                generation: recorder::generation(),
                site,
            }));
            *all.entry(&known.name).or_insert(known)
        }
    };
    hint_for(name.as_ptr()).store(std::ptr::from_ref(known).cast_mut(), Release);
    Some(known.site)
}
