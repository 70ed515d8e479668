//! Hears of each thread's start and end, by standing in front of `pthread_create`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use lanescope_format::time::Nanos;
use libc::{pthread_attr_t, pthread_key_t, pthread_t};

use super::watched::{Ending, Origin};
use super::{Ticker, WatchedThread};
use crate::core::{guard, os, peek, recorder, threads};
use crate::hook::libraries::Library;

type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Routine, *mut c_void) -> c_int;

/// What a source that uses no ticks wants done for each thread that the program starts.
pub struct ThreadListener {
    /// This runs on the thread that is about to start another.
    pub before_creation: fn(),
    /// This runs on the new thread, before the program's routine.
    pub on_start: fn(),
}

static LISTENER: OnceLock<ThreadListener> = OnceLock::new();

/// Sets the listener. Only the first call counts.
pub fn listen(listener: ThreadListener) {
    let _ = LISTENER.set(listener);
}

/// What a new thread needs in order to register itself and run the program's routine.
#[derive(Clone, Copy)]
struct Start {
    ticker: Option<&'static Ticker>,
    routine: Routine,
    argument: *mut c_void,
    origin: Origin,
    number: u32,
    stack_bytes: usize,
}

/// # Safety
/// The caller must keep the contract of the C library's `pthread_create`.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    // The lookup takes no lock of ours, since a library's constructor may get here while it holds
    // the loader's.
    static ORIGINAL: OnceLock<Option<Create>> = OnceLock::new();
    // SAFETY: the type is that of the function.
    let find = || guard::run(None, || unsafe { Library::NEXT.symbol(c"pthread_create") });
    let known = ORIGINAL.get().copied().unwrap_or_else(find);
    let Some(create) = *ORIGINAL.get_or_init(|| known) else {
        return libc::EAGAIN;
    };
    let listener = LISTENER.get().filter(|_| !threads::is_spawning());
    listener.inspect(|listener| guard::run_without_cancellation(listener.before_creation));
    if !threads::is_spawning() {
        guard::run_without_cancellation(recorder::leave_stack_for_saver);
    }
    let new_start = |ticker| {
        // SAFETY: the attributes are the program's own for this call.
        let stack_bytes = unsafe { stack_bytes(attributes) };
        Some(Start::new(ticker, routine, argument, stack_bytes))
    };
    let ticker = super::own();
    let is_watched = ticker.is_some() || listener.is_some();
    let start = guard::run(None, || is_watched.then(|| new_start(ticker))?);
    // SAFETY: this is the program's own call. The box goes to the new thread, or is taken back if
    // there is none.
    unsafe {
        let Some(start) = start else {
            return create(thread, attributes, routine, argument);
        };
        let result = create(thread, attributes, begin, start.cast());
        if result != 0 {
            guard::run((), || Box::from_raw(start).cancel());
        }
        result
    }
}

/// Returns the size of the stack that a thread with these attributes gets.
///
/// # Safety
/// `attributes` must be initialised, or null for the defaults.
unsafe fn stack_bytes(attributes: *const pthread_attr_t) -> usize {
    let mut defaults = std::mem::MaybeUninit::uninit();
    let mut bytes = 0;
    // SAFETY: the attributes that are read are initialised. The defaults own no memory, so they
    // need not be destroyed.
    unsafe {
        libc::pthread_attr_init(defaults.as_mut_ptr());
        libc::pthread_attr_getstacksize(
            if attributes.is_null() {
                defaults.as_ptr()
            } else {
                attributes
            },
            &mut bytes,
        );
    }
    bytes
}

impl Start {
    fn new(
        ticker: Option<&'static Ticker>,
        routine: Routine,
        argument: *mut c_void,
        stack_bytes: usize,
    ) -> *mut Self {
        ticker.inspect(|ticker| _ = ticker.starting.fetch_add(1, SeqCst));
        let (origin, number) = if threads::is_spawning() {
            (Origin::Agent, 0)
        } else {
            ticker.inspect(|ticker| ticker.count_in());
            let number = ticker.map_or(0, Ticker::next_number);
            (Origin::Created(routine as usize), number)
        };
        Box::into_raw(Box::new(Self {
            ticker,
            routine,
            argument,
            origin,
            number,
            stack_bytes,
        }))
    }

    fn cancel(self) {
        let Some(ticker) = self.ticker else { return };
        ticker.starting.fetch_sub(1, SeqCst);
        if self.origin != Origin::Agent {
            ticker.count_out();
        }
    }
}

/// Runs a new thread. It holds nothing to drop, so a thread that exits or is cancelled unwinds past
/// it.
///
/// # Safety
/// `start` must come from [`Start::new`], and nothing else may use it.
unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` made the box for this thread, with the program's own routine and
    // argument.
    unsafe {
        let Start {
            ticker,
            routine,
            argument,
            origin,
            number,
            stack_bytes,
        } = *Box::from_raw(start.cast::<Start>());
        if let Some(ticker) = ticker {
            if ticker.period.is_some() {
                peek::note_stack_size(stack_bytes);
            }
            guard::run((), || register(ticker, origin, number));
        }
        if let Some(listener) = LISTENER.get().filter(|_| origin != Origin::Agent) {
            guard::run((), listener.on_start);
        }
        routine(argument)
    }
}

/// Registers the calling thread, which the tick thread then arms.
pub(super) fn register(ticker: &Ticker, origin: Origin, number: u32) {
    static EXIT_KEY: OnceLock<Option<pthread_key_t>> = OnceLock::new();
    let tid = os::tid();
    let thread = Arc::new(WatchedThread::new(
        tid,
        origin,
        number,
        ticker.period.is_some(),
    ));
    ticker.by_tid.insert(&thread);
    thread
        .signal_stacks
        .iter()
        .for_each(super::signal::Stacks::take_signals);
    // SAFETY: the destructor has the right type. Any value but null has it called.
    unsafe {
        let mut key = 0;
        let key = EXIT_KEY.get_or_init(|| {
            (libc::pthread_key_create(&mut key, Some(on_exit)) == 0).then_some(key)
        });
        if let Some(key) = key.filter(|_| origin != Origin::Agent) {
            libc::pthread_setspecific(key, Arc::as_ptr(&thread).cast());
        }
    }
    guard::lock(&ticker.new_threads).push(thread);
    ticker.starting.fetch_sub(1, SeqCst);
    if origin != Origin::Agent {
        ticker.tick_thread.wake();
    }
}

extern "C" fn on_exit(_: *mut c_void) {
    guard::run(None, || {
        let ticker = super::own()?;
        let thread = ticker.by_tid.this_thread()?;
        let name = rustix::thread::name()
            .map(|name| name.into_bytes())
            .unwrap_or_default();
        let cpu_ns = ticker
            .period
            .map_or(0, |period| thread.account.last_owed_ns(thread.tid, period));
        thread
            .ending
            .set(Ending {
                time: Nanos::now(),
                name,
                cpu_ns,
            })
            .ok()
            .map(|()| ticker.count_out())
    });
}
