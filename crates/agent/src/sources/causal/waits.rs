//! The calls by which threads block and wake each other.

use std::ffi::c_void;

use lanescope_format::causal::Delay;

use super::delays;
use crate::hook::imports::{self, Arguments, OnStack, Original, wrapper};

type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// What a function does to threads.
#[derive(Clone, Copy)]
enum Role {
    Wakes,
    /// The function waits, and returns 0 once it is woken.
    Blocks,
    Barrier,
    Creates,
    CreatesC11,
    Exits,
    SystemCall,
}

macro_rules! table {
    ($($role:ident => $($name:ident)*;)*) => {
        [$($({
            static ORIGINAL: Original = Original::new();
            wrapper!($name, &ORIGINAL, |arguments, [seventh, eighth]| {
                call(&ORIGINAL, Role::$role, arguments, [seventh, eighth])
            })
        }),*),*]
    };
}

pub fn add_wrappers() {
    let wrappers = table! {
        Wakes => pthread_mutex_unlock pthread_rwlock_unlock pthread_spin_unlock pthread_cond_signal
            pthread_cond_broadcast sem_post pthread_kill mtx_unlock cnd_signal cnd_broadcast;
        Blocks => pthread_mutex_lock pthread_mutex_timedlock pthread_mutex_clocklock pthread_rwlock_rdlock
            pthread_rwlock_wrlock pthread_rwlock_timedrdlock pthread_rwlock_timedwrlock pthread_cond_wait
            pthread_cond_timedwait pthread_cond_clockwait sem_wait sem_timedwait sem_clockwait pthread_join
            pthread_timedjoin_np sigwait mtx_lock cnd_wait cnd_timedwait thrd_join;
        Barrier => pthread_barrier_wait;
        Creates => pthread_create;
        CreatesC11 => thrd_create;
        Exits => pthread_exit thrd_exit;
        SystemCall => syscall;
    };
    if !crate::core::sanitizer::watches_threads() {
        imports::add(wrappers);
    }
}

/// Makes a call, and settles the thread's delays as its role demands. This holds nothing to drop,
/// so a thread that is cancelled unwinds past it.
///
/// # Safety
/// `arguments` must be valid for `original`, and `role` must be that function's.
unsafe fn call(
    original: &Original,
    role: Role,
    mut arguments: Arguments,
    on_stack: OnStack,
) -> isize {
    const FUTEX_WAITS: [i32; 3] = [
        libc::FUTEX_WAIT,
        libc::FUTEX_WAIT_BITSET,
        libc::FUTEX_LOCK_PI,
    ];
    // SAFETY: the arguments are the program's own, or start a thread through `begin`.
    let call = |arguments| unsafe { original.call_with(arguments, on_stack) };
    let is_futex = arguments[0] == libc::SYS_futex as usize;
    let role = match role {
        Role::SystemCall if !is_futex => return call(arguments),
        Role::SystemCall if FUTEX_WAITS.contains(&(arguments[2] as i32 & libc::FUTEX_CMD_MASK)) => {
            Role::Blocks
        }
        role => role,
    };
    match role {
        Role::Wakes | Role::SystemCall => delays::pay(),
        Role::Exits => delays::end_thread(),
        Role::Barrier => return delays::while_blocked(|| call(arguments)),
        Role::Blocks => {
            let blocked_at = delays::before_blocking();
            let result = call(arguments);
            if result as i32 == 0 {
                delays::after_waking(blocked_at);
            }
            return result;
        }
        Role::Creates | Role::CreatesC11 => {
            delays::pay();
            let routine = if matches!(role, Role::Creates) { 2 } else { 1 };
            let start = Box::into_raw(Box::new(ThreadStart {
                routine: arguments[routine],
                argument: arguments[routine + 1],
                settled: delays::settled(),
            }));
            arguments[routine..][..2]
                .copy_from_slice(&[begin as Routine as usize, start.expose_provenance()]);
            let result = call(arguments);
            // SAFETY: no thread has taken the box.
            drop((result as i32 != 0).then(|| unsafe { Box::from_raw(start) }));
            return result;
        }
    }
    call(arguments)
}
/// What a new thread needs: the program's routine with its argument, and its creator's settled
/// delay.
struct ThreadStart {
    routine: usize,
    argument: usize,
    settled: Delay,
}

/// Runs a new thread's routine. The thread starts from where its creator stood, and pays at its
/// end, since that wakes whoever joins it.
///
/// # Safety
/// `start` must be a boxed [`ThreadStart`] that nothing else owns.
unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: this is the box that was made for this thread, with the program's own routine and its
    // argument.
    unsafe {
        let ThreadStart {
            routine,
            argument,
            settled,
        } = *Box::from_raw(start.cast::<ThreadStart>());
        delays::begin_thread(settled);
        let result = std::mem::transmute::<usize, Routine>(routine)(argument as *mut c_void);
        delays::end_thread();
        result
    }
}
