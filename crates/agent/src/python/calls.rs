//! What happens at each Python call and return, whichever hook reports it.
//!
//! A code object carries its site in its extra data, so the common case is two loads and no lookup, and a
//! new object at a freed one's address is never mistaken for it.

use lanescope_wire::landmarks::Landmark;
use lanescope_wire::record::{Record, Site, SiteId, SiteKind, Text};
use lanescope_wire::time::Ticks;

use super::api::Object;
use super::layout::code_slot;
use super::{Interpreter, field, qualified_names, stack};
use crate::recorder::{self, Thread};
use crate::{clock, shield};

/// The stored value has the recorder's generation in its upper half, then these two bits, then the site.
const HIDDEN: usize = 1 << 31;
const LANDMARK: usize = 1 << 30;

#[inline(always)]
unsafe fn stored(interpreter: &Interpreter, code: Object) -> usize {
    // SAFETY: the caller passes a code object, and holds the GIL.
    unsafe { code_slot(code, interpreter.code_extra, interpreter.site_slot) }
}

/// The site, if the value is from this process image and has no bit from `LOWEST_FLAG` up.
#[inline(always)]
fn site_in<const LOWEST_FLAG: usize>(stored: usize) -> Option<SiteId> {
    let is_plain = (stored ^ (recorder::generation() as usize) << 32) < LOWEST_FLAG;
    is_plain.then_some(SiteId((stored % LANDMARK) as u32))
}

/// Needs a code object, and the GIL.
#[inline(always)]
pub unsafe fn enter(interpreter: &Interpreter, code: Object, now: Ticks) {
    // SAFETY: the caller's promise.
    unsafe {
        match site_in::<LANDMARK>(stored(interpreter, code)) {
            Some(_) if recorder::is_paused() => Thread::current().enter_hidden(),
            Some(site) => Thread::current().enter(site, now),
            None => enter_slowly(interpreter, code),
        }
    }
}

/// Needs a code object, and the GIL.
#[inline(always)]
pub unsafe fn exit(interpreter: &Interpreter, code: Object, now: Ticks) {
    // SAFETY: the caller's promise.
    match site_in::<HIDDEN>(unsafe { stored(interpreter, code) }) {
        Some(site) => Thread::current().exit(site, now),
        None => Thread::current().exit_unknown(),
    }
}

#[cold]
unsafe fn enter_slowly(interpreter: &Interpreter, code: Object) {
    // SAFETY: the caller's promise.
    let entered = shield::run(None, || unsafe {
        let known = site_in::<HIDDEN>(stored(interpreter, code)).filter(|_| !recorder::is_paused());
        let site = known.or_else(|| define(interpreter, code))?;
        if stored(interpreter, code) & LANDMARK == 0 {
            Thread::current().enter(site, clock::now());
        } else {
            Thread::current().enter_with(Record::EnterFrom { site, origin: super::origin() });
        }
        Some(())
    });
    if entered.is_none() {
        Thread::current().enter_hidden();
    }
}

unsafe fn define(interpreter: &Interpreter, code: Object) -> Option<SiteId> {
    let Interpreter { api, layout, site_slot, .. } = interpreter;
    // SAFETY: the caller passes a code object, and holds the GIL.
    unsafe {
        if stored(interpreter, code) & HIDDEN != 0 {
            return None;
        }
        // Even in a pause: a module's names can be worked out only while its code object lives.
        let derived_name = qualified_names::of(interpreter, code);
        if recorder::is_paused() {
            return None;
        }
        let file = layout.text(field(code, layout.code.file));
        if stack::is_own_package(&file) {
            (api.set_code_slot)(code, *site_slot, HIDDEN);
            return None;
        }
        let name = derived_name.map_or_else(|| layout.text(field(code, layout.code.name)), Into::into);
        let line = field::<i32>(code, layout.code.first_line).max(0) as u32;
        let is_library = stack::owner_of(&file, &interpreter.standard_library) == stack::Owner::Library;
        let site = recorder::define(Site {
            file: Text(&file),
            line,
            is_library,
            ..Site::named(SiteKind::PythonFunction, &name)
        })?;
        let flag = Landmark::of(&file, &name).map_or(0, |_| LANDMARK);
        (api.set_code_slot)(
            code,
            *site_slot,
            (recorder::generation() as usize) << 32 | flag | site.0 as usize,
        );
        Some(site)
    }
}
