//! The hooks that code built with `-finstrument-functions` calls. With no selection, every such
//! call is recorded.

use std::arch::naked_asm;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lanescope_format::record::SiteId;
use lanescope_format::word::Head;
use lanescope_symbols::Binary;
use lanescope_sys::stack_text::StackText;

use super::call_stack::{CallStack, OpenCall};
use super::calls::{self, Calls, ThreadCalls};
use super::modules::{self, Module};
use crate::core::mute::Mute;
use crate::core::recorder::{self, StoredSite, Thread, throttle};
use crate::core::{clock, filter, life_cycle, side_stack};
use crate::hook::libraries::Library;
use crate::hook::objects::Object;

const NAMES: [&CStr; 2] = [c"__cyg_profile_func_enter", c"__cyg_profile_func_exit"];
/// The site of a function that the selection or the filter leaves out.
const NOT_WANTED: SiteId = SiteId(u32::MAX);
const KNOWN_BITS: u32 = 16;
const MAX_PROBES: usize = 16;

type Hook = unsafe extern "C" fn(function: usize, call_site: usize);

/// An open-addressed table of functions' sites, by address. It is written only under the loader's
/// lock.
static KNOWN: [(AtomicUsize, StoredSite); 1 << KNOWN_BITS] =
    [const { (AtomicUsize::new(0), StoredSite::new()) }; _];

#[inline(always)]
fn places_for(function: usize) -> impl Iterator<Item = &'static (AtomicUsize, StoredSite)> {
    let start = function.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - KNOWN_BITS);
    (start..start + MAX_PROBES).map(|index| &KNOWN[index % KNOWN.len()])
}

/// Returns a function's site in this process, both as stored and as an id. The address is read
/// again in case the entry changed meanwhile.
#[inline(always)]
fn known(function: usize) -> Option<(u64, SiteId)> {
    let (address, site) =
        places_for(function).find(|(address, _)| address.load(Acquire) == function)?;
    let stored = site.stored();
    StoredSite::if_current(stored)
        .filter(|_| address.load(Acquire) == function)
        .map(|site| (stored, site))
}

/// Empties the table, since an unloaded library's addresses may be reused.
pub fn forget_functions() {
    KNOWN
        .iter()
        .filter(|(address, _)| address.load(Relaxed) != 0)
        .for_each(|(address, _)| address.store(0, Release));
}

/// A module's functions in order of address, each with its symbol if it is wanted.
pub struct Symbols {
    functions: Vec<(usize, Option<Box<[u8]>>)>,
    wants_unnamed: bool,
}

impl Symbols {
    /// Reads a module's symbols. All that needs the heap is done here, at the module's first call.
    fn read(module: &Module, bias: usize) -> Self {
        let is_wanted = |symbol: &[u8]| {
            modules::matcher().is_none_or(|matcher| {
                matcher.takes_module(&module.path) && matcher.takes_function(symbol)
            }) && filter::keeps_native(symbol)
        };
        let binary = Binary::open(&module.path).ok();
        let symbols = binary
            .as_ref()
            .and_then(|binary| binary.functions().ok())
            .unwrap_or_default();
        let functions = symbols
            .chunk_by(|one, next| one.address == next.address)
            .map(|aliases| {
                let wanted = aliases
                    .iter()
                    .map(|symbol| symbol.name)
                    .find(|name| is_wanted(name));
                (
                    bias.wrapping_add(aliases[0].address as usize),
                    wanted.map(Box::from),
                )
            });
        let this = Self {
            functions: functions.collect(),
            wants_unnamed: is_wanted(b""),
        };
        if this.wants_unnamed || this.functions.iter().any(|(_, symbol)| symbol.is_some()) {
            modules::note_match();
            modules::prepare();
        }
        this
    }
}

/// Looks a function up in its module, defines its site, and enters it in the table.
fn learn(function: usize) -> Option<(u64, SiteId)> {
    modules::with_module_at(function, |module, bias| {
        let symbols = module
            .hooked
            .take()
            .unwrap_or_else(|| Symbols::read(module, bias));
        let file = module.path.file_name().unwrap_or_default().display();
        let unnamed =
            StackText::<300>::formatted(format_args!("{file}+{:#x}", function.wrapping_sub(bias)));
        let symbol = match symbols
            .functions
            .binary_search_by_key(&function, |(address, _)| *address)
        {
            Ok(index) => symbols.functions[index].1.as_deref(),
            Err(_) => Some(unnamed.as_bytes()).filter(|_| symbols.wants_unnamed),
        };
        let is_free =
            |(address, _): &&(AtomicUsize, _)| [0, function].contains(&address.load(Relaxed));
        if let Some((address, site)) = places_for(function)
            .find(is_free)
            .or(places_for(function).next())
        {
            address.store(0, Release);
            site.take();
            match symbol {
                Some(symbol) => _ = calls::define(site, function, symbol),
                None => site.set(NOT_WANTED),
            }
            address.store(function, Release);
        }
        module.hooked = Some(symbols);
        known(function)
    })?
}

/// Points an object's imports of the hooks at the agent's. A rewritten library would otherwise find
/// the C library's first.
pub fn offer_to(object: &Object) {
    for (name, hook) in NAMES.into_iter().zip([enter_hook as Hook, exit_hook]) {
        // SAFETY: the hooks have the signatures that compilers call.
        unsafe { object.redirect_import(name, hook as *const ()) };
    }
}

/// Returns the hooks that the program would have called, and whether there is a recording.
#[inline(always)]
fn originals() -> (&'static [Option<Hook>; 2], bool) {
    static ORIGINALS: OnceLock<([Option<Hook>; 2], bool)> = OnceLock::new();
    let (hooks, is_recording) = ORIGINALS.get().unwrap_or_else(|| {
        // SAFETY: the type is the hooks' own.
        let hooks = NAMES.map(|name| unsafe { Library::NEXT.symbol(name) });
        let is_recording = life_cycle::session().is_some();
        ORIGINALS.get_or_init(|| (hooks, is_recording))
    });
    (hooks, *is_recording)
}

/// Defines the hooks. Each passes on its caller's stack pointer and its own return address. It has
/// a second name because the exported one may stand for the C library's, even in here.
macro_rules! hooks {
    ($($exported:ident, $own:ident => $work:ident;)*) => {$(
        hooks!(#[unsafe(no_mangle)] $exported => $work);
        hooks!($own => $work);
    )*};
    ($(#[$attribute:meta])? $name:ident => $work:ident) => {
        /// # Safety
        /// Only instrumented code may call this, with its function and the place of its call.
        #[unsafe(naked)]
        $(#[$attribute])?
        unsafe extern "C" fn $name(function: usize, call_site: usize) {
            naked_asm!(".cfi_startproc", "lea rdx, [rsp + 8]", "mov rcx, [rsp]", "jmp {}", ".cfi_endproc", sym $work)
        }
    };
}

hooks! {
    __cyg_profile_func_enter, enter_hook => enter;
    __cyg_profile_func_exit, exit_hook => exit;
}

fn is_silent() -> bool {
    Mute::InAgent.is_set() || Mute::ForGood.is_set()
}

/// Runs `change` on the first stream's frames, unless that stream is in use. `change` gets a way to
/// write an event, and returns whether it succeeded.
#[inline(always)]
fn try_quickly(
    thread: &Thread,
    stack: usize,
    change: impl FnOnce(&CallStack, &mut dyn FnMut(Head) -> bool) -> bool,
) -> bool {
    thread.try_reserved(|chunk| {
        ThreadCalls::current().writing_at.set(stack);
        let is_done = change(&ThreadCalls::current().frames[0], &mut |head| {
            chunk.try_write_head(head, clock::now())
        });
        ThreadCalls::current().writing_at.set(0);
        is_done
    })
}

/// Whether an open call at the same height was entered from the very same place, which means that a
/// jump has ended it. Inlined functions call the hooks too, so several open calls may have one
/// height.
#[inline(always)]
fn was_here_before(frames: &CallStack, new: OpenCall) -> bool {
    frames
        .open()
        .take_while(|frame| frame.height == new.height)
        .any(|frame| frame.hook_call == new.hook_call)
}

/// Records an entry. `stack` is the caller's stack pointer, and `hook_call` is where it called the
/// hook.
///
/// # Safety
/// `function` and `call_site` must be what instrumented code passed to the hook.
unsafe extern "C-unwind" fn enter(
    function: usize,
    call_site: usize,
    stack: usize,
    hook_call: usize,
) {
    let ([original, _], is_recording) = originals();
    let thread = Thread::current();
    // SAFETY: this is the hook that the program meant to call, with its own arguments.
    original.inspect(|original| unsafe { original(function, call_site) });
    let found = known(function);
    if !is_recording || is_silent() || found.is_some_and(|(_, site)| site == NOT_WANTED) {
        return;
    }
    // A call that is not recorded still gets a frame, so that its exit is not taken for another's.
    let is_hidden = recorder::is_pause_on()
        || Mute::Asked.is_set()
        || found.is_some_and(|(_, site)| throttle::is_throttled(site));
    let frame = |site| OpenCall {
        height: ThreadCalls::current().height(stack),
        site: if is_hidden { 0 } else { site },
        function,
        hook_call,
    };
    let is_done = found.is_some_and(|(stored, site)| {
        try_quickly(thread, stack, |frames, write| {
            let frame = frame(stored);
            let is_ordinary = frames.has_room()
                && frames
                    .open()
                    .next()
                    .is_none_or(|top| top.height >= frame.height)
                && !was_here_before(frames, frame);
            (is_ordinary && (is_hidden || write(Head::enter(site))))
                .then(|| frames.push(frame))
                .is_some()
        })
    });
    if !is_done {
        side_stack::run(|| {
            let Some(calls) = Calls::at(stack) else {
                return;
            };
            if let Some((stored, _)) = found
                .or_else(|| learn(function))
                .filter(|(_, site)| *site != NOT_WANTED)
            {
                calls.end_below(stack);
                while was_here_before(calls.frames, frame(stored)) {
                    calls.end_top();
                }
                calls.begin(frame(stored));
            }
        });
    }
}

/// Records an exit. The arguments are as for [`enter`].
///
/// # Safety
/// `function` and `call_site` must be what instrumented code passed to the hook.
unsafe extern "C-unwind" fn exit(
    function: usize,
    call_site: usize,
    stack: usize,
    hook_call: usize,
) {
    let ([_, original], is_recording) = originals();
    let thread = Thread::current();
    if is_recording && !is_silent() && known(function).is_none_or(|(_, site)| site != NOT_WANTED) {
        // Where the hook is reached by a tail call, the function's frame is gone from the stack
        // already.
        let is_tail_call = hook_call == call_site;
        let is_done = try_quickly(thread, stack, |frames, write| {
            let height = ThreadCalls::current().height(stack);
            let mut open = frames.open();
            let Some(top) = open.next().filter(|top| top.function == function) else {
                return false;
            };
            let innermost_alive = if is_tail_call { open.next() } else { Some(top) };
            let is_ordinary = innermost_alive.is_none_or(|frame| frame.height >= height);
            is_ordinary
                && StoredSite::if_current(top.site).is_none_or(|site| write(Head::exit(site)))
                && frames.pop().is_some()
        });
        if !is_done {
            side_stack::run(|| {
                let Some(calls) = Calls::at(stack) else {
                    return;
                };
                calls.end_below(stack);
                let top = calls
                    .frames
                    .open()
                    .next()
                    .filter(|_| !is_tail_call)
                    .map(|top| top.height);
                let mut alike = calls
                    .frames
                    .open()
                    .take_while(|frame| Some(frame.height) == top);
                let inner = alike.position(|frame| frame.function == function);
                (0..inner.map_or(0, |inner| inner + 1)).for_each(|_| calls.end_top());
            });
        }
    }
    // SAFETY: this is the hook that the program meant to call, with its own arguments.
    original.inspect(|original| unsafe { original(function, call_site) });
}
