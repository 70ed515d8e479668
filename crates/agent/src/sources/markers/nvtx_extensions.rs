//! NVTX's extensions. Scalar counters are recorded. Events that are described only by a binary
//! schema are counted as losses, and still take their place on the stack of ranges.

use std::ffi::{c_char, c_int};

use lanescope_format::loss::LossCode;
use lanescope_format::record::Text;

use super::nvtx::{self, by_id};
use super::nvtx_domains::{Domain, DomainHandle};
use super::{Token, c_text};
use crate::core::{guard, life_cycle, recorder};

/// The start of `nvtxExtModuleInfo_t`.
#[repr(C)]
struct Module {
    nvtx_version: u16,
    size: u16,
    id: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
}

/// `nvtxExtModuleSegment_t`.
#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut *const (),
}

/// The start of `nvtxCounterAttr_t`.
#[repr(C)]
struct CounterAttributes {
    size: usize,
    schema: u64,
    name: *const c_char,
    description: *const c_char,
    scope: u64,
    semantics: *const (),
    id: u64,
}

/// Fills the slots of an extension's functions. Returns 0 if nothing is being recorded.
///
/// # Safety
/// Only NVTX may call this, with the description of one of its modules.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtxExtension(module: &Module) -> c_int {
    const PAYLOADS: u16 = 2;
    const COUNTERS: u16 = 4;

    let functions: &[(usize, *const ())] = match module.id {
        _ if life_cycle::session().is_none() => return 0,
        PAYLOADS => &by_id! {
            2 => skip, 3 => skip_push, 4 => nvtx::domain_pop, 5 => skip, 6 => nvtx::domain_end, 16 => skip, 17 => skip,
        },
        COUNTERS => {
            &by_id! { 0 => register_counter, 1 => sample_integer, 2 => sample_real, 3 => skip, 5 => skip }
        }
        _ => &[],
    };
    // SAFETY: both modules have one segment, whose `slot_count` slots are indexed by callback id.
    unsafe {
        if let Some(segment) = module
            .segments
            .as_ref()
            .filter(|_| module.segment_count > 0)
        {
            for (id, function) in functions.iter().filter(|(id, _)| *id < segment.slot_count) {
                segment.slots.add(*id).write(*function);
            }
        }
    }
    1
}

/// Stands in for any function whose event has a binary schema, and counts the loss.
extern "C" fn skip() -> Token {
    if !recorder::is_paused() {
        guard::run((), || {
            recorder::count_loss(
                LossCode::MarkersMissing,
                "NVTX events with a binary schema were not recorded",
                1,
            )
        });
    }
    Token::default()
}

extern "C" fn skip_push(domain: DomainHandle) -> c_int {
    skip();
    nvtx::push_begun(domain, Default::default())
}

/// # Safety
/// The name in `attributes` must be null or a C string.
unsafe extern "C" fn register_counter(
    domain: DomainHandle,
    attributes: Option<&CounterAttributes>,
) -> u64 {
    guard::run(0, || {
        let Some(attributes) = attributes else {
            return 0;
        };
        // SAFETY: the name is null or a C string.
        Domain::of(domain).register_counter(attributes.id, unsafe { c_text(attributes.name) }.0)
    })
}

extern "C" fn sample_integer(domain: DomainHandle, id: u64, value: i64) {
    sample_real(domain, id, value as f64);
}

extern "C" fn sample_real(domain: DomainHandle, id: u64, value: f64) {
    guard::run((), || match Domain::of(domain).counter_name(id) {
        Some(name) => super::counter(Text(name), value, Text::default()),
        None => recorder::count_loss(
            LossCode::MarkersMissing,
            "NVTX samples named no registered counter",
            1,
        ),
    });
}
