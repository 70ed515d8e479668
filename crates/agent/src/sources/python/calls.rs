//! What happens at each Python call and return, whichever hook reports it.
//!
//! A code object carries its site in its extra data, so the common case is two loads and no lookup, and a
//! new object at a freed one's address is never mistaken for it. The filter's verdict lies there too.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use lanescope_format::record::{Record, Site, SiteId, SiteKind, Text};
use lanescope_format::time::Ticks;
use lanescope_knowledge::functions::KnownFunction;
use lanescope_knowledge::ownership::Owner;

use super::api::Object;
use super::layout::code_slot;
use super::switch::{self, Switch};
use super::{Interpreter, field, names, qualified_names, sampled, stack};
use crate::core::recorder::{self, Thread, throttle};
use crate::core::{clock, filter, guard};
use crate::sources::ThreadState;
use crate::sources::shared::code::memory::OwnMemory;

/// The stored value has the recorder's generation in its upper half, then two bits, then the site.
const LANDMARK: usize = 1 << 30;
/// These two have no generation, so they hold in a forked child as well.
const SKIPPED: usize = 1 << 31;
const KEPT_BUT_UNDEFINED: usize = 1;

/// Whether a function is worth hearing of again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Kept,
    Skipped,
}

#[inline(always)]
unsafe fn stored(interpreter: &Interpreter, code: Object) -> usize {
    // SAFETY: the caller passes a code object, and holds the GIL.
    unsafe { code_slot(code, interpreter.code_extra, interpreter.site_slot) }
}

/// Whether the function's calls are left out, by a filter or because it only passes markers on.
///
/// # Safety
/// `code` must be a code object, and the caller must hold the GIL.
pub unsafe fn is_skipped(interpreter: &Interpreter, code: Object) -> bool {
    // SAFETY: the caller's promise.
    unsafe { stored(interpreter, code) == SKIPPED }
}

/// The site, if the value is from this process image and has no bit from `LOWEST_FLAG` up.
#[inline(always)]
fn site_in<const LOWEST_FLAG: usize>(stored: usize) -> Option<SiteId> {
    let is_plain = (stored ^ (recorder::generation() as usize) << 32) < LOWEST_FLAG;
    is_plain.then_some(SiteId((stored % LANDMARK) as u32))
}

/// Needs a code object, and the GIL.
#[inline(always)]
pub unsafe fn enter(interpreter: &Interpreter, code: Object, now: Ticks) -> Verdict {
    // SAFETY: the caller's promise.
    let (stored, thread) = (unsafe { stored(interpreter, code) }, Thread::current());
    match (
        site_in::<LANDMARK>(stored),
        ThreadState::current().python_calls.get(),
    ) {
        (Some(site), _) if throttle::is_throttled(site) => {
            // SAFETY: the caller's promise.
            return unsafe { enter_throttled(interpreter, code) };
        }
        (Some(site), Switch::On) if !recorder::is_paused() => thread.enter(site, now),
        _ if stored == SKIPPED => return Verdict::Skipped,
        (_, switch) if stored != 0 && (switch == Switch::Off || recorder::is_paused()) => {
            thread.enter_hidden()
        }
        // SAFETY: the caller's promise.
        _ => return unsafe { enter_slowly(interpreter, code, None) },
    }
    Verdict::Kept
}

/// Needs a code object, and the GIL.
#[inline(always)]
pub unsafe fn exit(interpreter: &Interpreter, code: Object, now: Ticks) -> Verdict {
    // SAFETY: the caller's promise.
    let stored = unsafe { stored(interpreter, code) };
    match site_in::<SKIPPED>(stored) {
        Some(site) => Thread::current().exit(site, now),
        None if stored == SKIPPED => return Verdict::Skipped,
        None => Thread::current().exit_unknown(),
    }
    Verdict::Kept
}

/// The function is dropped for good only once no other call of it is open, since each of those still needs its exit.
/// Needs a code object, and the GIL.
#[cold]
unsafe fn enter_throttled(interpreter: &Interpreter, code: Object) -> Verdict {
    /// A prime, so that functions which take turns all get one.
    const CALLS_PER_TRY: u32 = 10_007;
    static CALLS: AtomicU32 = AtomicU32::new(0);
    CALLS.store((CALLS.load(Relaxed) + 1) % CALLS_PER_TRY, Relaxed);
    let open = || sampled::get()?.count_frames_of(code, &mut OwnMemory::new(0..0, 0));
    if CALLS.load(Relaxed) == 0 && guard::run(None, open) == Some(1) {
        // SAFETY: the caller's promise.
        unsafe { (interpreter.api.set_code_slot)(code, interpreter.site_slot, SKIPPED) };
        return Verdict::Skipped;
    }
    Thread::current().enter_hidden();
    Verdict::Kept
}

/// With a `module`, this is a decorator's call on behalf of a function that has no frame yet, and is recorded
/// even where calls are off. Needs a code object, and the GIL.
#[cold]
pub unsafe fn enter_slowly(
    interpreter: &Interpreter,
    code: Object,
    module: Option<&[u8]>,
) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe {
        let entered = guard::run(None, || {
            let is_recorded = (switch::is_on() || module.is_some()) && !recorder::is_paused();
            if site_in::<SKIPPED>(stored(interpreter, code)).is_none() {
                decide(interpreter, code, module, is_recorded);
            }
            let site = site_in::<SKIPPED>(stored(interpreter, code)).filter(|_| is_recorded)?;
            if stored(interpreter, code) & LANDMARK == 0 {
                Thread::current().enter(site, clock::now());
            } else {
                Thread::current().enter_with(Record::EnterFrom {
                    site,
                    origin: super::origin(),
                });
            }
            Some(())
        });
        match entered {
            None if stored(interpreter, code) == SKIPPED => return Verdict::Skipped,
            None => Thread::current().enter_hidden(),
            Some(()) => {}
        }
        Verdict::Kept
    }
}

/// Stores the verdict, which every call needs so that its entry and its exit agree; and the site if `defines`.
unsafe fn decide(interpreter: &Interpreter, code: Object, module: Option<&[u8]>, defines: bool) {
    let Interpreter {
        api,
        layout,
        site_slot,
        names_by_module,
        ..
    } = interpreter;
    // SAFETY: the caller passes a code object, and holds the GIL.
    unsafe {
        let store = |value| _ = (api.set_code_slot)(code, *site_slot, value);
        // Even in a pause: a module's names can be worked out only while its code object lives.
        let derived_name = qualified_names::of(interpreter, code);
        let mut name =
            derived_name.map_or_else(|| layout.text(field(code, layout.code.name)), Cow::from);
        let mut file = layout.text(field(code, layout.code.file));
        let is_library = stack::owner_of(&file, &interpreter.standard_library) == Owner::Library;
        let landmark = KnownFunction::find_feature(&file, &name).map_or(0, |_| LANDMARK);
        let is_new = stored(interpreter, code) == 0;
        if stored(interpreter, code) == SKIPPED || stack::is_own_package(&file) {
            return store(SKIPPED);
        }
        if *names_by_module || is_new && filter::is_set() {
            let class = module
                .is_none()
                .then(|| names::class_of_self(interpreter, code))
                .flatten();
            let module = module.map_or_else(|| names::module(interpreter, &file), Vec::from);
            let prefix =
                class.map_or_else(|| module.clone(), |class| [&module[..], &class].join(&b'.'));
            let bare = name.rsplit(|byte| *byte == b'.').next().unwrap_or_default();
            let (region, path) = ([&prefix, bare].join(&b':'), names::absolute(&file));
            let is_kept = || match names_by_module {
                true => {
                    let mut hidden = interpreter.hidden_functions.iter();
                    !hidden.any(|hidden| hidden.as_bytes() == bare)
                        && filter::keeps_function(&[&[&region]], &[], &path)
                }
                false => {
                    filter::keeps_function(&[&[&region], &[&name]], &[&module, b":", &name], &path)
                }
            };
            if is_new && !is_kept() {
                return store(SKIPPED);
            }
            if *names_by_module {
                (name, file) = (region.into(), path.into());
            }
        }
        let line = field::<i32>(code, layout.code.first_line).max(0) as u32;
        let site = Site {
            file: Text(&file),
            line,
            is_library,
            ..Site::named(SiteKind::PythonFunction, &name)
        };
        store(match defines.then(|| recorder::define(site)).flatten() {
            Some(site) => (recorder::generation() as usize) << 32 | landmark | site.0 as usize,
            None => KEPT_BUT_UNDEFINED,
        });
    }
}
