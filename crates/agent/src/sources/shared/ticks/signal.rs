//! The signal that carries ticks, and the stacks that it is handled on.
//!
//! It is the one that glibc keeps for `setuid`. glibc lets no program block, handle or wait for
//! that, so every signal that a program can name stays its own. What glibc itself sends is passed
//! on.

use std::ffi::{c_int, c_ulong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{LazyLock, OnceLock};

use lanescope_sys::address_space;
use libc::{siginfo_t, stack_t, ucontext_t};
use memmap2::{MmapOptions, MmapRaw};

use lanescope_format::loss::LossCode;

use super::{Tick, Ticker, WatchedThread};
use crate::arch::{self, frames, system_call};
use crate::core::guard;
use crate::core::peek::PAGE_BYTES;
use crate::sources::shared::code::memory::OwnMemory;
use crate::sources::shared::code::walker::SIGNAL_RETURN;

pub const SIGNAL: c_int = 33;
/// A perf event's signal has the code `POLL_IN`.
const FROM_PERF_EVENT: c_int = 1;

/// The size of the stack for signals. The program's own handlers run on it too, if they ask for
/// such a stack. The odd size marks it as ours.
static SIGNAL_STACK_BYTES: LazyLock<usize> =
    LazyLock::new(|| if address_space::is_tight() { 128 << 10 } else { 512 << 10 } - 48);
const WORK_STACK_BYTES: usize = 128 << 10;
/// `AT_MINSIGSTKSZ`: the room that the kernel needs on a stack for one signal.
const SIGNAL_FRAME_BYTES: c_ulong = 51;

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A signal's action in the kernel's own form, since glibc's `sigaction` refuses this signal.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: c_ulong,
    restorer: usize,
    mask: u64,
}

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
static ORIGINAL: OnceLock<Action> = OnceLock::new();

pub fn install() {
    let exchange = |new: Option<&Action>| {
        let mut old = Action::default();
        let new = new.map_or(0, |new| std::ptr::from_ref(new).expose_provenance());
        // SAFETY: the kernel reads one action and writes another.
        unsafe {
            system_call(
                libc::SYS_rt_sigaction,
                [SIGNAL as usize, new, (&raw mut old).expose_provenance(), 8],
            )
        };
        old
    };
    let original = *ORIGINAL.get_or_init(|| exchange(None));
    if original.handler > libc::SIG_IGN {
        SIGNAL_RETURN.store(original.restorer, Relaxed);
        let flags = original.flags | libc::SA_ONSTACK as c_ulong;
        exchange(Some(&Action {
            handler: on_signal as Handler as usize,
            flags,
            mask: u64::MAX,
            ..original
        }));
        IS_INSTALLED.store(true, SeqCst);
    } else {
        crate::core::recorder::report_loss(
            LossCode::SamplesMissing,
            "stacks were not sampled: the C library is not glibc",
            "record without --sample",
        );
    }
}

/// Whether the handler is in place. No thread may be armed before that.
pub fn is_installed() -> bool {
    IS_INSTALLED.load(SeqCst)
}

struct Delivery<'a> {
    ticker: &'a Ticker,
    thread: &'a WatchedThread,
    is_from_perf: bool,
    context: *mut ucontext_t,
}

/// Handles the signal. It may be on the program's own stack for signals, so it needs little room
/// until it has left that.
///
/// # Safety
/// Only the kernel may call it, as the handler of [`SIGNAL`].
unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel's arguments are valid, and the original is a handler of this kind. The
    // work stack is free, since this handler does not nest.
    unsafe {
        let code = (*info).si_code;
        if code != libc::SI_TIMER && code != FROM_PERF_EVENT {
            let original = ORIGINAL
                .get()
                .map(|action| std::mem::transmute::<usize, Handler>(action.handler));
            original.inspect(|original| original(signal, info, context));
        } else if let Some(ticker) = super::current()
            && let Some(thread) = ticker.by_tid.this_thread()
            && let Some(stacks) = &thread.signal_stacks
        {
            let delivery = Delivery {
                ticker,
                thread,
                is_from_perf: code == FROM_PERF_EVENT,
                context: context.cast(),
            };
            arch::call_on_stack(
                stacks.0.as_ptr().addr() + stacks.0.len(),
                deliver,
                &delivery,
            );
        }
    }
}

extern "C" fn deliver(
    &Delivery {
        ticker,
        thread,
        is_from_perf,
        context,
    }: &Delivery,
) {
    let tick = || {
        // SAFETY: the context is this handler's to change. The kernel sets the stack from it on the
        // way out.
        let signal_stack = unsafe { &mut (*context).uc_stack };
        if signal_stack.ss_size == 0 {
            *signal_stack = thread.signal_stacks.as_ref()?.for_signals();
        }
        let cpu_ns = match is_from_perf {
            true => thread.account.perf_tick(thread.tid, ticker.period?),
            false => thread.account.timer_tick(thread.tid),
        };
        (cpu_ns > 0 && thread.ending().is_none()).then_some(())?;
        // SAFETY: each address is that of a register within the context.
        let read = |address| Some(unsafe { (address as *const usize).read() });
        let registers = frames::registers_in_context(context.expose_provenance(), read)?;
        let memory = OwnMemory::new(thread.stack.clone(), registers.stack);
        ticker.listener.tick(Tick {
            thread,
            registers,
            memory,
            cpu_ns,
        });
        Some(())
    };
    // The guard keeps `errno`, which another kind of thread may not have.
    match thread.pthread {
        Some(_) => _ = guard::run(None, tick),
        None => _ = catch_unwind(AssertUnwindSafe(tick)),
    }
}

/// One thread's mapping. From the lowest address it holds a guard page, the stack that the kernel
/// delivers signals on, and the stack for the agent's work.
pub struct Stacks(MmapRaw);

impl Stacks {
    pub fn new() -> Option<Self> {
        (!address_space::is_nearly_used_up()).then_some(())?;
        let len =
            (PAGE_BYTES + *SIGNAL_STACK_BYTES + WORK_STACK_BYTES).next_multiple_of(PAGE_BYTES);
        let stacks = MmapRaw::from(
            MmapOptions::new()
                .len(len)
                .stack()
                .no_reserve_swap()
                .map_anon()
                .ok()?,
        );
        // SAFETY: the page is the mapping's own.
        unsafe { libc::mprotect(stacks.as_mut_ptr().cast(), PAGE_BYTES, libc::PROT_NONE) };
        Some(Self(stacks))
    }

    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.0.as_ptr().addr()) < self.0.len()
    }

    fn for_signals(&self) -> stack_t {
        stack_t {
            ss_sp: self.0.as_mut_ptr().wrapping_add(PAGE_BYTES).cast(),
            ss_flags: 0,
            ss_size: *SIGNAL_STACK_BYTES,
        }
    }

    /// Makes this the calling thread's stack for signals, unless the program has given it one.
    pub fn take_signals(&self) {
        let mut present = NO_STACK;
        // SAFETY: the stack lives for as long as the thread.
        unsafe {
            exchange_stack(std::ptr::null(), &mut present);
            if [0, *SIGNAL_STACK_BYTES].contains(&present.ss_size) {
                exchange_stack(&self.for_signals(), std::ptr::null_mut());
            }
        }
    }
}

const NO_STACK: stack_t = stack_t {
    ss_sp: std::ptr::null_mut(),
    ss_flags: libc::SS_DISABLE,
    ss_size: 0,
};

/// Makes the system call `sigaltstack`, which the export below hides.
///
/// # Safety
/// `old` must be null or writable, and a stack that `new` describes must outlive its use.
unsafe fn exchange_stack(new: *const stack_t, old: *mut stack_t) -> c_int {
    // SAFETY: the kernel checks both pointers, and the caller vouches for what they lead to.
    unsafe { libc::syscall(libc::SYS_sigaltstack, new, old) as c_int }
}

/// Shows the program no stack of ours, which some runtimes would adopt and later unmap. Ours stays
/// in place of none, and of one that has no room for a tick.
///
/// # Safety
/// The caller must keep the contract of the C library's `sigaltstack`.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaltstack(new: *const stack_t, old: *mut stack_t) -> c_int {
    let thread = super::own().and_then(|ticker| ticker.by_tid.this_thread());
    // SAFETY: this is the program's own call, whose pointers the kernel has tried before they are
    // followed here.
    unsafe {
        let result = exchange_stack(new, old);
        let Some((thread, stacks)) =
            thread.and_then(|thread| Some((thread, thread.signal_stacks.as_ref()?)))
        else {
            return result;
        };
        let (spared_size, spared_start) = &thread.spared_stack;
        if result == 0
            && old
                .as_ref()
                .is_some_and(|old| old.ss_size == *SIGNAL_STACK_BYTES)
        {
            *old = match spared_size.load(Relaxed) as usize {
                0 => NO_STACK,
                ss_size => stack_t {
                    ss_sp: spared_start.load(Relaxed),
                    ss_size,
                    ..*old
                },
            };
        }
        let mut present = NO_STACK;
        let least = (libc::getauxval(SIGNAL_FRAME_BYTES) as usize).max(3 << 10) + (1 << 10);
        if result == 0
            && !new.is_null()
            && exchange_stack(std::ptr::null(), &mut present) == 0
            && present.ss_size < least
        {
            spared_size.store(present.ss_size as u32, Relaxed);
            spared_start.store(present.ss_sp, Relaxed);
            exchange_stack(&stacks.for_signals(), std::ptr::null_mut());
        }
        result
    }
}
