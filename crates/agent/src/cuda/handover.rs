//! CUPTI serves one client. When the program starts a profiler of its own, such as `torch.profiler`, the
//! agent sees its first call to CUPTI coming, finishes up and gives way, so that profiler works as ever.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use lanescope_wire::loss::LossCode;

use super::cupti::{NOT_INITIALIZED, Status};
use super::metrics::dispatches;
use super::{CONNECTION, Holder, OTHER_PROFILER_FIX};
use crate::collector::{self, Runtime};
use crate::libraries::{self, Library};
use crate::{objects, session, shield};

/// What the CUPTI that the agent holds exported, before [`guard`].
static GUARDED: OnceLock<Vec<(&CStr, usize)>> = OnceLock::new();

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
        Holder::AgentStopping.passes_to(Holder::Program);
        let reason = "CUDA calls and device work were not recorded after the program started its own profiler, \
                      since CUPTI serves one client";
        session::report(LossCode::DeviceUnrecorded, reason, OTHER_PROFILER_FIX);
    }
}

/// Python loads its extensions, and so their CUPTI, outside the global scope.
fn original(name: &CStr, wrapper: *const ()) -> Option<*mut c_void> {
    let guarded = || GUARDED.get()?.iter().find(|it| it.0 == name).map(|it| it.1 as *mut c_void);
    let in_library = |library: Library| {
        library
            .address(name)
            .and_then(|it| if it.cast_const().cast() == wrapper { guarded() } else { Some(it) })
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
