//! The API tracer, which calls a tool before and after each function of the core.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::memory::Context;
use crate::{Result, at, clock, implement, lock, objects, out, require};

struct Tracer {
    user_data: usize,
    /// The table of prologues, and that of epilogues.
    callbacks: Mutex<[ze_callbacks_t; 2]>,
}

static ENABLED: Mutex<Vec<Arc<Tracer>>> = Mutex::new(Vec::new());
/// The length of [`ENABLED`], so that a call with no tracer takes no lock.
static ENABLED_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread is in a callback. The calls that a callback makes are not traced.
    static IS_IN_CALLBACK: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// A call whose prologues have run, with each tracer's epilogue and data for this call.
pub struct Call(Vec<(Arc<Tracer>, Option<ze_callback_t>, *mut c_void)>);

impl Tracer {
    fn call(
        &self,
        callback: Option<ze_callback_t>,
        arguments: &[*mut c_void],
        result: u32,
        data: &mut *mut c_void,
    ) {
        let Some(callback) = callback else { return };
        IS_IN_CALLBACK.set(true);
        // SAFETY: a function's structure of parameters is a pointer to each argument, in order.
        unsafe {
            callback(
                arguments.as_ptr().cast_mut().cast(),
                result,
                self.user_data as *mut c_void,
                data,
            )
        };
        IS_IN_CALLBACK.set(false);
    }

    fn get_disabled(handle: zet_tracer_exp_handle_t) -> Result<Arc<Self>> {
        let tracer = objects::get::<Self>(handle.0)?;
        let is_enabled = lock(&ENABLED)
            .iter()
            .any(|enabled| Arc::ptr_eq(enabled, &tracer));
        require(!is_enabled, ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE).map(|()| tracer)
    }
}

impl Call {
    /// Runs the prologues of the enabled tracers, which may change the arguments.
    #[inline(never)]
    pub fn enter(function: &str, arguments: &[*mut c_void]) -> Option<Self> {
        if ENABLED_COUNT.load(Relaxed) == 0 || IS_IN_CALLBACK.get() {
            return None;
        }
        let slot = TRACED_FUNCTIONS.iter().position(|name| *name == function)?;
        let tracers = lock(&ENABLED).clone();
        let enter = |tracer: Arc<Tracer>| {
            let [prologue, epilogue] = lock(&tracer.callbacks).each_ref().map(|table| table[slot]);
            let mut data = std::ptr::null_mut();
            tracer.call(prologue, arguments, ZE_RESULT_SUCCESS, &mut data);
            (tracer, epilogue, data)
        };
        Some(Self(tracers.into_iter().map(enter).collect()))
    }

    #[inline(never)]
    pub fn leave(self, arguments: &[*mut c_void], result: ze_result_t) {
        for (tracer, epilogue, mut data) in self.0 {
            tracer.call(epilogue, arguments, result, &mut data);
        }
    }
}

fn set_callbacks(
    tracer: zet_tracer_exp_handle_t,
    side: usize,
    table: *const ze_callbacks_t,
) -> Result {
    lock(&Tracer::get_disabled(tracer)?.callbacks)[side] = *at(table)?;
    Ok(())
}

implement! {
    zetTracerExpCreate(context, descriptor, tracer) {
        let descriptor = objects::get::<Context>(context.0).and(at(descriptor))?;
        let tracer = out(tracer)?;
        require(!descriptor.pUserData.is_null(), ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        let callbacks = Mutex::new([[None; TRACED_FUNCTIONS.len()]; 2]);
        tracer.0 = objects::add(Arc::new(Tracer { user_data: descriptor.pUserData.expose_provenance(), callbacks }));
        Ok(())
    }
    zetTracerExpDestroy(handle) {
        let tracer = Tracer::get_disabled(handle)?;
        require(!IS_IN_CALLBACK.get(), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
        objects::remove::<Tracer>(handle.0)?;
        // Any other reference is that of a call whose epilogue is still to come.
        clock::wait(u64::MAX, || require(Arc::strong_count(&tracer) == 1, ZE_RESULT_NOT_READY))
    }
    zetTracerExpSetPrologues(tracer, table) { set_callbacks(tracer, 0, table) }
    zetTracerExpSetEpilogues(tracer, table) { set_callbacks(tracer, 1, table) }
    zetTracerExpSetEnabled(tracer, is_wanted) {
        let tracer = objects::get::<Tracer>(tracer.0)?;
        let mut enabled = lock(&ENABLED);
        enabled.retain(|other| !Arc::ptr_eq(other, &tracer));
        enabled.extend((is_wanted != 0).then_some(tracer));
        ENABLED_COUNT.store(enabled.len(), Relaxed);
        Ok(())
    }
}
