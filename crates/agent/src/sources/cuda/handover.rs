//! CUPTI serves one client. When the program starts a profiler of its own, such as
//! `torch.profiler`, the agent sees its first call to CUPTI coming, finishes up and gives way, so
//! that profiler works as ever.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{PoisonError, RwLock};

use lanescope_format::loss::LossCode;

use super::cupti::{DRIVER_DOMAIN, Handle, MAX_CALLBACK_ID, NOT_INITIALIZED, SUCCESS, Status};
use super::metrics::dispatches;
use super::{CONNECTION, Connection, Holder, OTHER_PROFILER_FIX, calls};
use crate::core::{guard, life_cycle, recorder};
use crate::hook::libraries::{self, Library};
use crate::hook::objects::{self, Object};
use crate::hook::tripwire;

static WANTS_FINALIZING: AtomicBool = AtomicBool::new(false);
/// Whether CUPTI has been finalized. Each thread that is finalizing it holds the lock for reading.
static FINALIZED: RwLock<AtomicBool> = RwLock::new(AtomicBool::new(false));

/// Makes the agent give way when the program calls one of [`ENTRY_POINTS`] in this copy of CUPTI.
///
/// The agent's own exports are not enough. Some profilers, such as Proton and XLA's, look CUPTI's
/// functions up in the library itself, perhaps before CUDA starts, and a CUPTI in `LD_PRELOAD`
/// comes before the agent. Every copy is guarded, since Proton brings its own and the driver serves
/// only one.
pub fn guard(cupti: &Object) {
    // SAFETY: these functions take only integers and pointers.
    unsafe { tripwire::on_exports(cupti, ENTRY_POINTS.iter().copied(), |_| give_way()) };
}

/// Returns the function of this name in `library`, and never the agent's stand-in for it.
pub fn unguarded(library: Library, name: &CStr) -> Option<*mut c_void> {
    library
        .address(name)
        .map(|address| tripwire::original_of(address.cast()).cast_mut().cast())
}

/// Leaves CUPTI to the program, first stopping the agent's own use of it if that has begun.
fn give_way() {
    if !Holder::Nobody.passes_to(Holder::Program)
        && let Some(connection) = CONNECTION.get()
        && Holder::Agent.passes_to(Holder::AgentStopping)
    {
        dispatches::release();
        super::COLLECTOR.stop();
        connection.disable();
        if !can_be_finalized(connection) || !finalize(connection) {
            connection.unsubscribe();
        }
        Holder::AgentStopping.passes_to(Holder::Program);
        let reason = "CUDA calls and device work were not recorded after the program started its own profiler, \
                      since CUPTI serves one client";
        recorder::report_loss(LossCode::DeviceUnrecorded, reason, OTHER_PROFILER_FIX);
    }
}

/// Before CUDA 12.6, a CUPTI that starts again after being finalized can crash a program that uses
/// graphs.
fn can_be_finalized(connection: &Connection) -> bool {
    const VERSION_OF_CUDA_12_6: u32 = 24;
    let mut version = VERSION_OF_CUDA_12_6;
    // SAFETY: the type is that of CUPTI's header.
    unsafe {
        let get_version = connection
            .library
            .symbol::<unsafe extern "C" fn(*mut u32) -> Status>(c"cuptiGetVersion");
        get_version.map(|get_version| get_version(&mut version));
    }
    version >= VERSION_OF_CUDA_12_6
}

/// Finalizes CUPTI, and returns whether that worked.
///
/// Until then CUPTI converts the device's times by readings of the agent's clock, and it refuses
/// its second interface, the `_v2` functions, because the agent has used the first. Other threads
/// may be launching, so finalizing is safe only in a callback at the exit of a CUDA call. This
/// function makes such a call.
fn finalize(connection: &Connection) -> bool {
    const HARMLESS_CALL: &CStr = c"cuCtxGetCurrent";
    let is_harmless_call = |id: &u32| {
        calls::name_of(&connection.cupti, DRIVER_DOMAIN, *id) == HARMLESS_CALL.to_str().ok()
    };
    let Some(id) = (0..MAX_CALLBACK_ID).find(is_harmless_call) else {
        return false;
    };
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
    *FINALIZED
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .get_mut()
}

/// Runs at the exit of each CUDA call that the agent listens to. Every thread that comes by while
/// CUPTI is being finalized must join in, so that CUPTI can hold it back. Returns whether this one
/// did.
#[inline]
pub fn finalize_if_wanted() -> bool {
    #[cold]
    fn join_in() -> Option<()> {
        let finalized = FINALIZED.read().unwrap_or_else(PoisonError::into_inner);
        let address = unguarded(CONNECTION.get()?.library, c"cuptiFinalize")
            .filter(|_| WANTS_FINALIZING.load(SeqCst))?;
        // SAFETY: this is CUPTI's own function, and the exit of a CUDA call.
        let status = unsafe {
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> Status>(address)()
        };
        finalized.fetch_or(status == SUCCESS, SeqCst);
        Some(())
    }
    WANTS_FINALIZING.load(Relaxed) && join_in().is_some()
}

/// Finds the CUPTI function that the program would have called without the agent. Python loads its
/// extensions, and so their CUPTI, outside the global scope, so every loaded library is searched.
fn original(name: &CStr) -> Option<*mut c_void> {
    let in_library = |library| unguarded(library, name);
    let agent = life_cycle::session().map(|session| &session.settings.agent);
    in_library(Library::NEXT).or_else(|| {
        // If the agent had to open a copy of CUPTI, then the program's own came later.
        let mut others: Vec<_> = libraries::loaded_paths()
            .into_iter()
            .rev()
            .filter(|path| Some(path) != agent)
            .collect();
        others.sort_by_key(|path| !objects::has_name(path, "libcupti"));
        others
            .iter()
            .filter_map(|path| Library::if_loaded(path))
            .find_map(in_library)
    })
}

type EntryPoint = unsafe extern "C" fn(usize, usize, usize, usize) -> Status;

/// Gives way, and returns the function that the program's call would have reached. `found`
/// remembers that.
fn give_way_and_find(name: &CStr, found: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    give_way();
    if found.load(Relaxed).is_null() {
        let address = original(name)?;
        libraries::keep_loaded(address);
        found.store(address, Relaxed);
    }
    Some(found.load(Relaxed))
}

/// Exports a stand-in for each call with which a client takes CUPTI over. None has more than four
/// arguments, all in registers.
macro_rules! entry_points {
    ($($name:ident $symbol:literal)*) => {
    const ENTRY_POINTS: &[&CStr] = &[$($symbol),*];
    $(
        /// # Safety
        /// The arguments must be valid for CUPTI's function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> Status {
            static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            let Some(address) = guard::run(None, || give_way_and_find($symbol, &FOUND)) else {
                return NOT_INITIALIZED;
            };
            // SAFETY: the program's own call, passed on.
            unsafe { std::mem::transmute::<*mut c_void, EntryPoint>(address)(a, b, c, d) }
        }
    )*};
}

// XLA's profiler reads the clock before anything else, and while the agent has CUPTI that is the
// agent's clock.
entry_points! {
    cuptiSubscribe c"cuptiSubscribe"
    cuptiSubscribe_v2 c"cuptiSubscribe_v2"
    cuptiActivityEnable c"cuptiActivityEnable"
    cuptiActivityRegisterCallbacks c"cuptiActivityRegisterCallbacks"
    cuptiActivityRegisterTimestampCallback c"cuptiActivityRegisterTimestampCallback"
    cuptiActivitySetAttribute c"cuptiActivitySetAttribute"
    cuptiActivitySetAttribute_v2 c"cuptiActivitySetAttribute_v2"
    cuptiGetTimestamp c"cuptiGetTimestamp"
    cuptiFinalize c"cuptiFinalize"
}
