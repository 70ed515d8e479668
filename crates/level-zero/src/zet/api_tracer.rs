//! The API tracer, which calls back before and after each core call in a context's driver.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;
use std::sync::Arc;

use super::api::{call, output};
use super::handle::{Handle, raw_handles};
use super::{Context, Result};
use crate::*;

type Observer = Box<dyn Fn(Call) + Send + Sync>;

/// Reports calls of [`TRACED_FUNCTIONS`]. It starts disabled, and dropping it waits for callbacks
/// that are running.
pub struct ApiTracer {
    handle: Arc<Handle<zet_tracer_exp_handle_t>>,
}

raw_handles!(ApiTracer: zet_tracer_exp_handle_t);

/// One side of a call.
#[derive(Debug)]
pub struct Call<'a> {
    /// The function's C name.
    pub function: &'static str,
    /// What the call returned, or `None` before the call.
    pub result: Option<ze_result_t>,
    /// The address of an array with a pointer to each argument.
    pub parameters: *mut c_void,
    /// What the observer leaves here before a call, it finds here after.
    pub note: &'a mut usize,
}

/// Calls the observer for the function in one slot. A callback is not told its function, so each
/// slot has its own.
///
/// # Safety
///
/// `observer` must point to a live [`Observer`], and `note` must be null or point to a word that
/// belongs to this call.
unsafe extern "C" fn callback<const TENS: usize, const ONES: usize, const IS_AFTER: bool>(
    parameters: *mut c_void,
    result: ze_result_t,
    observer: *mut c_void,
    note: *mut *mut c_void,
) {
    let mut spare = 0;
    // SAFETY: the driver passes the tracer's observer, which outlives it, and null or a word for
    // this call.
    let (observer, note) =
        unsafe { (&*observer.cast::<Observer>(), note.cast::<usize>().as_mut()) };
    let function = TRACED_FUNCTIONS
        .get(TENS * 10 + ONES)
        .copied()
        .unwrap_or_default();
    let call = Call {
        function,
        result: IS_AFTER.then_some(result),
        parameters,
        note: note.unwrap_or(&mut spare),
    };
    // A panic must not unwind into the driver.
    let _ = catch_unwind(AssertUnwindSafe(|| observer(call)));
}

fn callbacks<const IS_AFTER: bool>() -> ze_callbacks_t {
    macro_rules! rows {
        ($($tens:literal)*) => { [$(rows!(@$tens 0 1 2 3 4 5 6 7 8 9)),*] };
        (@$tens:literal $($ones:literal)*) => { [$(callback::<$tens, $ones, IS_AFTER> as ze_callback_t),*] };
    }
    let rows: [_; TRACED_FUNCTIONS.len().div_ceil(10)] = rows!(0 1 2 3 4 5 6 7 8 9 10 11);
    std::array::from_fn(|slot| Some(rows[slot / 10][slot % 10]))
}

impl Context {
    /// Makes a tracer, whose `observer` runs on the calling thread. Intel's driver has one only
    /// under `ZET_ENABLE_API_TRACING_EXP=1`.
    pub fn api_tracer(&self, observer: impl Fn(Call) + Send + Sync + 'static) -> Result<ApiTracer> {
        let api = self.api();
        let observer = Arc::<Observer>::new(Box::new(observer));
        let stype = ZET_STRUCTURE_TYPE_TRACER_EXP_DESC;
        let pUserData = Arc::as_ptr(&observer).cast_mut().cast();
        let descriptor = zet_tracer_exp_desc_t {
            stype,
            pNext: null(),
            pUserData,
        };
        let raw = output(Default::default(), |raw| {
            call!(api, zetTracerExpCreate(self.raw(), &descriptor, raw))
        })?;
        let handle = Handle::owned(api, raw, self.clone(), move |api, raw| {
            let _ = call!(api, zetTracerExpSetEnabled(raw, false.into()));
            // A tracer that lives on may still call back.
            call!(api, zetTracerExpDestroy(raw)).inspect_err(|_| std::mem::forget(observer.clone()))
        });
        call!(
            api,
            zetTracerExpSetPrologues(raw, &mut callbacks::<false>())
        )?;
        call!(api, zetTracerExpSetEpilogues(raw, &mut callbacks::<true>()))?;
        Ok(ApiTracer { handle })
    }
}

impl ApiTracer {
    /// Starts or stops the callbacks.
    pub fn set_enabled(&mut self, is_enabled: bool) -> Result<()> {
        call!(
            self.api(),
            zetTracerExpSetEnabled(self.raw(), is_enabled.into())
        )
    }
}
