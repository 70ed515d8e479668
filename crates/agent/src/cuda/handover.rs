//! CUPTI serves one client. When the program starts a profiler of its own, such as `torch.profiler`, the
//! agent sees its first call to CUPTI coming, finishes up and gives way, so that profiler works as ever.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{OnceLock, PoisonError, RwLock};

use lanescope_wire::loss::LossCode;

use super::cupti::{DRIVER_DOMAIN, Handle, MAX_CALLBACK_ID, NOT_INITIALIZED, SUCCESS, Status};
use super::metrics::dispatches;
use super::{CONNECTION, Connection, Holder, OTHER_PROFILER_FIX, calls};
use crate::collector::{self, Runtime};
use crate::libraries::{self, Library};
use crate::{objects, session, shield};

/// What the CUPTI that the agent holds exported, before [`guard`].
static GUARDED: OnceLock<Vec<(&CStr, usize)>> = OnceLock::new();
static WANTS_FINALIZING: AtomicBool = AtomicBool::new(false);
/// Each thread that is finalizing CUPTI holds this for reading.
static FINALIZED: RwLock<AtomicBool> = RwLock::new(AtomicBool::new(false));

/// Some profilers, such as Proton and XLA's, look CUPTI's functions up in the library itself.
pub fn guard(library: Library) {
    let own = TAKEOVERS.iter().filter_map(|(name, _)| Some((*name, library.address(name)?.addr())));
    let originals = GUARDED.get_or_init(|| own.collect());
    objects::find(|object| {
        let is_cupti = originals.first().is_some_and(|(_, address)| object.contains(*address as _));
        for (name, wrapper) in TAKEOVERS.iter().filter(|_| is_cupti) {
            // SAFETY: the wrapper passes on whatever it is given.
            unsafe { object.redirect_export(name, *wrapper as *const ()) };
        }
        is_cupti
    });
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
        let address = guarded(c"cuptiFinalize").filter(|_| WANTS_FINALIZING.load(SeqCst))?;
        // SAFETY: this is CUPTI's own function, and the exit of a CUDA call.
        let status =
            unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> Status>(address)() };
        finalized.fetch_or(status == SUCCESS, SeqCst);
        Some(())
    }
    WANTS_FINALIZING.load(Relaxed) && join_in().is_some()
}

fn guarded(name: &CStr) -> Option<*mut c_void> {
    GUARDED.get()?.iter().find(|(guarded, _)| *guarded == name).map(|(_, address)| *address as *mut c_void)
}

/// Python loads its extensions, and so their CUPTI, outside the global scope.
fn original(name: &CStr, wrapper: *const ()) -> Option<*mut c_void> {
    let in_library = |library: Library| {
        library
            .address(name)
            .and_then(|it| if it.cast_const().cast() == wrapper { guarded(name) } else { Some(it) })
    };
    let agent = session::get().map(|session| &session.settings.agent);
    in_library(Library::NEXT).or_else(|| {
        // If the agent had to open a copy of CUPTI, then the program's own came later.
        let mut others: Vec<_> =
            libraries::loaded_paths().into_iter().rev().filter(|path| Some(path) != agent).collect();
        others.sort_by_key(|path| !libraries::has_name(path, "libcupti"));
        others.iter().filter_map(|path| Library::if_loaded(path)).find_map(in_library)
    })
}

type Takeover = unsafe extern "C" fn(usize, usize, usize, usize) -> Status;

/// The calls with which a client takes CUPTI over. None has more than four arguments, all in registers.
macro_rules! takeovers {
    ($($name:ident $symbol:literal)*) => {
    const TAKEOVERS: &[(&CStr, Takeover)] = &[$(($symbol, $name)),*];
    $(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> Status {
            shield::run((), give_way);
            let Some(address) = shield::run(None, || original($symbol, $name as *const ())) else {
                return NOT_INITIALIZED;
            };
            // SAFETY: the program's own call, passed on.
            unsafe { std::mem::transmute::<*mut c_void, Takeover>(address)(a, b, c, d) }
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
