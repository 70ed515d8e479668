//! CUPTI serves one client. When the program starts a profiler of its own, such as `torch.profiler`, the
//! agent sees its first call to CUPTI coming, finishes up and gives way, so that profiler works as ever.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{PoisonError, RwLock};

use lanescope_wire::loss::LossCode;

use super::cupti::{DRIVER_DOMAIN, Handle, MAX_CALLBACK_ID, NOT_INITIALIZED, SUCCESS, Status};
use super::metrics::dispatches;
use super::{CONNECTION, Connection, Holder, OTHER_PROFILER_FIX, calls};
use crate::collector::{self, Runtime};
use crate::libraries::{self, Library};
use crate::objects::{self, Object};
use crate::takeover::Takeover;
use crate::{session, shield};

/// What the guarded CUPTI exported before [`guard`], in the order of [`TAKEOVERS`]. It is 0 for what it lacks.
static GUARDED: [AtomicUsize; TAKEOVERS.len()] = [const { AtomicUsize::new(0) }; _];
static WANTS_FINALIZING: AtomicBool = AtomicBool::new(false);
/// Each thread that is finalizing CUPTI holds this for reading.
static FINALIZED: RwLock<AtomicBool> = RwLock::new(AtomicBool::new(false));

/// The agent's own exports are not enough. Some profilers, such as Proton and XLA's, look CUPTI's functions up in the
/// library itself, perhaps before CUDA starts, and a CUPTI in `LD_PRELOAD` comes before the agent.
///
/// Only one copy is guarded: the first that is loaded, which is the one that the agent uses.
pub fn guard(cupti: &Object) {
    let (name, wrapper) = TAKEOVERS[0];
    if cupti.own_export(name).is_none() {
        return;
    }
    let mut has_guarded_another = false;
    objects::find(|other| {
        has_guarded_another = other.export(name) == Some(wrapper as _) && !other.contains(wrapper as _);
        has_guarded_another
    });
    if has_guarded_another {
        return;
    }
    let mut takeover = Takeover::of(cupti);
    for ((name, wrapper), original) in TAKEOVERS.iter().zip(&GUARDED) {
        original.store(cupti.export(name).map_or(0, <*const ()>::addr), SeqCst);
        // SAFETY: the wrapper passes on whatever it is given.
        unsafe { takeover.redirect(name, *wrapper as *const ()) };
    }
    takeover.finish();
}

/// The same, for a CUPTI that the agent has opened, whatever its file is called.
pub fn guard_opened(library: Library) {
    let Some(address) = library.address(c"cuptiUnsubscribe") else { return };
    objects::find(|object| object.contains(address).then(|| guard(object)).is_some());
}

/// The function of this name in `library`, and never the agent's wrapper of it.
pub fn unguarded(library: Library, name: &CStr) -> Option<*mut c_void> {
    let address = library.address(name)?;
    match TAKEOVERS.iter().position(|(_, wrapper)| *wrapper as *mut c_void == address) {
        Some(index) => {
            Some(GUARDED[index].load(SeqCst) as *mut c_void).filter(|original| !original.is_null())
        }
        None => Some(address),
    }
}

fn give_way() {
    if !Holder::Nobody.passes_to(Holder::Program)
        && let Some(connection) = CONNECTION.get()
        && Holder::Agent.passes_to(Holder::AgentStopping)
    {
        dispatches::release();
        collector::stop(Runtime::Cuda);
        connection.disable();
        if !has_second_interface(connection) || !finalize(connection) {
            connection.unsubscribe();
        }
        Holder::AgentStopping.passes_to(Holder::Program);
        let reason = "CUDA calls and device work were not recorded after the program started its own profiler, \
                      since CUPTI serves one client";
        session::report(LossCode::DeviceUnrecorded, reason, OTHER_PROFILER_FIX);
    }
}

fn has_second_interface(connection: &Connection) -> bool {
    connection.library.address(c"cuptiActivityEnable_v2").is_some()
}

/// Once the first interface has been used, CUPTI refuses the second, the `_v2` functions, until it is finalized.
/// Other threads may be launching, so that is safe only in a callback at the exit of a CUDA call. This makes such
/// a call, and returns whether CUPTI was finalized.
fn finalize(connection: &Connection) -> bool {
    const HARMLESS_CALL: &CStr = c"cuCtxGetCurrent";
    let is_harmless_call =
        |id: &u32| calls::name_of(&connection.cupti, DRIVER_DOMAIN, *id) == HARMLESS_CALL.to_str().ok();
    let Some(id) = (0..MAX_CALLBACK_ID).find(is_harmless_call) else { return false };
    connection.listen(DRIVER_DOMAIN, id);
    WANTS_FINALIZING.store(true, SeqCst);
    libraries::with_loaded("libcuda.so", |driver| {
        let mut context = std::ptr::null_mut();
        // SAFETY: the type is that of cuda.h.
        unsafe {
            driver
                .symbol::<unsafe extern "C" fn(*mut Handle) -> Status>(HARMLESS_CALL)
                .map(|call| call(&mut context))
        }
    });
    WANTS_FINALIZING.store(false, SeqCst);
    // Another thread may have come first, and the profiler must not begin until that has finished.
    *FINALIZED.write().unwrap_or_else(PoisonError::into_inner).get_mut()
}

/// Runs at the exit of each CUDA call that the agent listens to. Every thread that comes by while CUPTI is being
/// finalized must join in, so that CUPTI can hold it back. Returns whether this one did.
#[inline]
pub fn finalize_if_wanted() -> bool {
    #[cold]
    fn join_in() -> Option<()> {
        let finalized = FINALIZED.read().unwrap_or_else(PoisonError::into_inner);
        let address = unguarded(CONNECTION.get()?.library, c"cuptiFinalize")
            .filter(|_| WANTS_FINALIZING.load(SeqCst))?;
        // SAFETY: this is CUPTI's own function, and the exit of a CUDA call.
        let status =
            unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> Status>(address)() };
        finalized.fetch_or(status == SUCCESS, SeqCst);
        Some(())
    }
    WANTS_FINALIZING.load(Relaxed) && join_in().is_some()
}

/// Python loads its extensions, and so their CUPTI, outside the global scope.
fn original(name: &CStr) -> Option<*mut c_void> {
    let in_library = |library| unguarded(library, name);
    let agent = session::get().map(|session| &session.settings.agent);
    in_library(Library::NEXT).or_else(|| {
        // If the agent had to open a copy of CUPTI, then the program's own came later.
        let mut others: Vec<_> =
            libraries::loaded_paths().into_iter().rev().filter(|path| Some(path) != agent).collect();
        others.sort_by_key(|path| !libraries::has_name(path, "libcupti"));
        others.iter().filter_map(|path| Library::if_loaded(path)).find_map(in_library)
    })
}

type Wrapper = unsafe extern "C" fn(usize, usize, usize, usize) -> Status;

/// The calls with which a client takes CUPTI over. None has more than four arguments, all in registers.
macro_rules! takeovers {
    ($($name:ident $symbol:literal)*) => {
    const TAKEOVERS: &[(&CStr, Wrapper)] = &[$(($symbol, $name::wrapper)),*];
    $(
        // The wrapper is apart from the export, whose address would be CUPTI's own if that came before the agent.
        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            #[inline(never)]
            pub unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize) -> Status {
                shield::run((), give_way);
                let Some(address) = shield::run(None, || original($symbol)) else { return NOT_INITIALIZED };
                // SAFETY: the program's own call, passed on.
                unsafe { std::mem::transmute::<*mut c_void, Wrapper>(address)(a, b, c, d) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> Status {
                // SAFETY: as above.
                unsafe { wrapper(a, b, c, d) }
            }
        }
    )*};
}

takeovers! {
    cuptiSubscribe c"cuptiSubscribe"
    cuptiSubscribe_v2 c"cuptiSubscribe_v2"
    cuptiActivityEnable c"cuptiActivityEnable"
    cuptiActivityRegisterCallbacks c"cuptiActivityRegisterCallbacks"
    cuptiActivityRegisterTimestampCallback c"cuptiActivityRegisterTimestampCallback"
    cuptiActivitySetAttribute c"cuptiActivitySetAttribute"
    cuptiActivitySetAttribute_v2 c"cuptiActivitySetAttribute_v2"
    cuptiFinalize c"cuptiFinalize"
}
