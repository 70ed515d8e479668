//! NVTX's core API. Each library that uses NVTX finds the agent through `NVTX_INJECTION64_PATH`,
//! and lets it fill a table of functions.

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Marker, Number, Record, Text};

use super::nvtx_domains::{Domain, DomainHandle};
use super::{Scope, Token, c_text, stack};
use crate::core::recorder::{self, Thread};
use crate::core::{guard, life_cycle};
use crate::sources::python;

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category: u32,
    color_type: i32,
    color: u32,
    payload_type: i32,
    reserved: i32,
    payload: u64,
    message_type: i32,
    message: *const c_void,
}

const _: () = assert!(size_of::<Attributes>() == 48);

/// What the agent records of an event's description.
#[derive(Default)]
struct Event<'a> {
    message: Cow<'a, [u8]>,
    category: u32,
    payload: Option<Number>,
}

/// One of the three ways to describe an event: the `A`, `W` and `Ex` forms of each function.
trait Description: Copy {
    /// # Safety
    /// The pointer must be null, or what NVTX's header says it is.
    unsafe fn event<'a>(self) -> Event<'a>;
}

type Narrow = *const c_char;
type Wide = *const libc::wchar_t;
type Full = *const Attributes;

impl Description for Narrow {
    /// # Safety
    /// The pointer must be null, or point to what NVTX's header says.
    unsafe fn event<'a>(self) -> Event<'a> {
        Event {
            // SAFETY: the pointer is null or a C string.
            message: unsafe { c_text(self) }.0.into(),
            ..Event::default()
        }
    }
}

impl Description for Wide {
    /// # Safety
    /// The pointer must be null, or point to what NVTX's header says.
    unsafe fn event<'a>(self) -> Event<'a> {
        if self.is_null() {
            return Event::default();
        }
        // SAFETY: the pointer is a wide string, which `wcslen` measures.
        let units = unsafe { std::slice::from_raw_parts(self, libc::wcslen(self)) };
        let characters = units
            .iter()
            .map(|unit| char::from_u32(*unit as u32).unwrap_or(char::REPLACEMENT_CHARACTER));
        Event {
            message: characters.collect::<String>().into_bytes().into(),
            ..Event::default()
        }
    }
}

/// `NVTX_PAYLOAD_TYPE_EXT`.
const EXTENDED_PAYLOAD: u32 = 0xdfbd_0009;

impl Description for Full {
    /// # Safety
    /// The pointer must be null, or point to what NVTX's header says.
    unsafe fn event<'a>(self) -> Event<'a> {
        // SAFETY: the pointer is null or points to attributes, whose message type says what the
        // message is.
        unsafe {
            let Some(attributes) = self.as_ref() else {
                return Event::default();
            };
            let Attributes {
                message,
                payload,
                category,
                ..
            } = *attributes;
            // These are the values of `nvtxMessageType_t`: ASCII, Unicode and registered.
            let message = match attributes.message_type {
                1 => message.cast::<c_char>().event().message,
                2 => message.cast::<libc::wchar_t>().event().message,
                3 => message
                    .cast::<Vec<u8>>()
                    .as_ref()
                    .map(Cow::from)
                    .unwrap_or_default(),
                _ => {
                    let is_in_schema = attributes.payload_type as u32 == EXTENDED_PAYLOAD;
                    recorder::count_loss(
                        LossCode::NamesMissing,
                        "NVTX events have their name in a binary schema, and are recorded with none",
                        is_in_schema.into(),
                    );
                    Cow::default()
                }
            };
            // These are the values of `nvtxPayloadType_t`: three types of 64 bits, then the same
            // three of 32.
            let payload = match attributes.payload_type {
                1 => Some(Number::Unsigned(payload)),
                2 => Some(Number::Signed(payload as i64)),
                3 => Some(Number::Real(f64::from_bits(payload))),
                4 => Some(Number::Unsigned((payload as u32).into())),
                5 => Some(Number::Signed((payload as i32).into())),
                6 => Some(Number::Real(f32::from_bits(payload as u32).into())),
                _ => None,
            };
            Event {
                message,
                category,
                payload,
            }
        }
    }
}

/// Reads an event's description and passes it to `write`, unless recording is paused.
///
/// # Safety
/// The description must be null, or point to what NVTX's header says.
unsafe fn record<T: Default>(
    domain: DomainHandle,
    description: impl Description,
    write: impl FnOnce(Marker) -> T,
) -> T {
    if recorder::is_paused() {
        return T::default();
    }
    guard::run(T::default(), || {
        let domain = Domain::of(domain);
        // SAFETY: NVTX passes a valid description, or null.
        let event = unsafe { description.event() };
        let category = domain.category(event.category);
        let caller = python::caller().unwrap_or_default();
        write(Marker {
            name: Text(&event.message),
            domain: Text(&domain.name),
            category: Text(&category),
            file: Text(&caller.file),
            line: caller.line,
            payload: event.payload,
        })
    })
}

/// Returns the stack that a domain's ranges go on. Each domain has its own.
fn owner(domain: DomainHandle) -> stack::Owner {
    ptr::from_ref(Domain::of(domain)).cast()
}

/// Pushes a range that has already begun, and returns its level.
pub(super) fn push_begun(domain: DomainHandle, begun: stack::Begun) -> c_int {
    stack::push(owner(domain), begun)
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn domain_mark<T: Description>(domain: DomainHandle, description: T) {
    // SAFETY: NVTX passes a valid description, or null.
    unsafe { record(domain, description, super::mark) }
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn domain_start<T: Description>(domain: DomainHandle, description: T) -> Token {
    // SAFETY: NVTX passes a valid description, or null.
    unsafe {
        record(domain, description, |marker| {
            super::begin(marker, Scope::Process)
        })
    }
}

pub(super) extern "C" fn domain_end(_: DomainHandle, token: Token) {
    guard::run((), || super::end(token, true));
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn domain_push<T: Description>(domain: DomainHandle, description: T) -> c_int {
    // SAFETY: NVTX passes a valid description, or null.
    push_begun(domain, unsafe {
        record(domain, description, super::begin_pushed)
    })
}

pub(super) extern "C" fn domain_pop(domain: DomainHandle) -> c_int {
    stack::pop(owner(domain), "NVTX pops had no range to end")
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn domain_name_category<T: Description>(domain: DomainHandle, id: u32, name: T) {
    guard::run((), || {
        // SAFETY: NVTX passes a valid description, or null.
        Domain::of(domain).name_category(id, &unsafe { name.event() }.message)
    });
}

/// Registers a string, and returns the address of its copy as the handle. NVTX has no call that
/// releases one.
///
/// # Safety
/// The text must be null, or a string of the type that NVTX's header says.
unsafe extern "C" fn register_string<T: Description>(_: DomainHandle, text: T) -> *const Vec<u8> {
    guard::run(ptr::null(), || {
        // SAFETY: NVTX passes a valid description, or null.
        Box::into_raw(Box::new(unsafe { text.event() }.message.into_owned())).cast_const()
    })
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn create_domain<T: Description>(name: T) -> DomainHandle {
    guard::run(None, || {
        // SAFETY: NVTX passes a valid description, or null.
        Some(Domain::named(&unsafe { name.event() }.message))
    })
}

/// # Safety
/// The text or description must be null, or point to what NVTX's header says.
unsafe extern "C" fn name_thread<T: Description>(tid: u32, name: T) {
    guard::run((), || {
        // Many callers pass `pthread_self()`, cut to 32 bits, where the kernel's id belongs.
        // SAFETY: `pthread_self` has no preconditions.
        let is_own_handle = tid == unsafe { libc::pthread_self() } as u32;
        let tid = if is_own_handle {
            rustix::thread::gettid().as_raw_pid() as u32
        } else {
            tid
        };
        // SAFETY: NVTX passes a valid description, or null.
        let name = unsafe { name.event() }.message;
        Thread::current().write(Record::ThreadName {
            tid,
            name: Text(&name),
            chosen: true,
        });
    });
}

macro_rules! in_default_domain {
    ($($name:ident = $in_domain:ident($($parameter:ident: $type:ty),*) -> $result:ty;)*) => {$(
        /// # Safety
        /// The description must be null, or point to what NVTX's header says.
        unsafe extern "C" fn $name<T: Description>($($parameter: $type),*) -> $result {
            // SAFETY: the arguments are passed on unchanged, and a null domain is the default one.
            unsafe { $in_domain(None, $($parameter),*) }
        }
    )*};
}

in_default_domain! {
    mark = domain_mark(description: T) -> ();
    start = domain_start(description: T) -> Token;
    push = domain_push(description: T) -> c_int;
    name_category = domain_name_category(id: u32, name: T) -> ();
}

extern "C" fn end(token: Token) {
    domain_end(None, token);
}

extern "C" fn pop() -> c_int {
    domain_pop(None)
}

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_int, *mut *const *mut *const (), *mut c_uint) -> c_int,
}

/// Pairs each of NVTX's callback ids with its function.
macro_rules! by_id {
    ($($id:literal => $function:expr),* $(,)?) => { [$(($id, $function as *const ())),*] };
}
pub(super) use by_id;

/// Fills a library's tables of NVTX functions. Returns 0 if nothing is being recorded.
///
/// # Safety
/// Only NVTX may call this, with its function that returns export tables.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    const CALLBACKS_TABLE: u32 = 1;
    const CORE_MODULE: c_int = 1;
    const DOMAINS_MODULE: c_int = 5;

    let core = by_id! {
        1 => mark::<Full>, 2 => mark::<Narrow>, 3 => mark::<Wide>,
        4 => start::<Full>, 5 => start::<Narrow>, 6 => start::<Wide>, 7 => end,
        8 => push::<Full>, 9 => push::<Narrow>, 10 => push::<Wide>, 11 => pop,
        12 => name_category::<Narrow>, 13 => name_category::<Wide>,
        14 => name_thread::<Narrow>, 15 => name_thread::<Wide>,
    };
    let domains = by_id! {
        1 => domain_mark::<Full>,
        2 => domain_start::<Full>, 3 => domain_end,
        4 => domain_push::<Full>, 5 => domain_pop,
        8 => domain_name_category::<Narrow>, 9 => domain_name_category::<Wide>,
        10 => register_string::<Narrow>, 11 => register_string::<Wide>,
        12 => create_domain::<Narrow>, 13 => create_domain::<Wide>,
    };
    // SAFETY: a module's table holds the address of each function pointer, by callback id. Ids
    // start at 1, and `count` of them are valid in every version.
    unsafe {
        let Some(callbacks) =
            life_cycle::session().and_then(|_| export_table(CALLBACKS_TABLE).as_ref())
        else {
            return 0;
        };
        for (module, functions) in [(CORE_MODULE, &core[..]), (DOMAINS_MODULE, &domains[..])] {
            let mut table = ptr::null();
            let mut count = 0;
            if (callbacks.module_table)(module, &mut table, &mut count) != 0 {
                for (id, function) in functions.iter().filter(|(id, _)| *id <= count as usize) {
                    if let Some(slot) = (*table.add(*id)).as_mut() {
                        *slot = *function;
                    }
                }
            }
        }
    }
    1
}
