//! Switches profiling on in every queue, while the program still sees the queue that it asked for.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::cl;
use super::runtime::{self, Handle, PROFILING_INFO_NOT_AVAILABLE, SUCCESS, info};
use crate::core::guard::{self, lock};
use crate::core::peek;
use crate::core::recorder::PerProcess;
use crate::sources::shared::api::Role;

const QUEUE_PROPERTIES: u32 = 0x1093;
const QUEUE_PROPERTIES_ARRAY: u32 = 0x1098;
const EVENT_COMMAND_QUEUE: u32 = 0x11d0;
const PROFILING: u64 = 1 << 1;
const ON_DEVICE: u64 = 1 << 2;
const MAX_PROPERTIES: usize = 64;

/// The queues to which the agent has added profiling, each with the list of properties that the
/// program gave. An entry outlives its queue, as the queue's events may, until there is a new queue
/// at that address.
static CHANGED: PerProcess<Mutex<FxHashMap<Handle, Vec<u64>>>> = PerProcess::new();

/// Notes a new queue. `asked` holds the program's properties if the agent has changed them.
fn remember(queue: Handle, asked: Option<Vec<u64>>) -> Handle {
    guard::run(None, || match asked {
        Some(asked) => lock(CHANGED.get()).insert(queue, asked),
        None => lock(CHANGED.get()).remove(&queue),
    });
    queue
}

pub fn of_event(event: Handle) -> Option<Handle> {
    info(|size, room, out| cl!(clGetEventInfo(event, EVENT_COMMAND_QUEUE, size, room, out)))
}

/// Returns the properties that the program gave, if the agent has added profiling to this queue.
fn asked_of(queue: Handle) -> Option<Vec<u64>> {
    guard::run(None, || lock(CHANGED.existing()?).get(&queue).cloned())
}

/// Reads a list of properties, which is pairs and then a zero. Returns it as given and with
/// profiling added, or `None` if it must stay as it is.
fn add_profiling(properties: *const u64) -> Option<(Vec<u64>, Vec<u64>)> {
    let mut asked = Vec::new();
    while !properties.is_null()
        && asked
            .last()
            .is_none_or(|last| *last != 0 || asked.len().is_multiple_of(2))
    {
        asked.push(
            peek::value(properties.wrapping_add(asked.len()))
                .filter(|_| asked.len() < MAX_PROPERTIES)?,
        );
    }
    let mut changed = asked.clone();
    match changed
        .chunks_exact_mut(2)
        .find(|pair| pair[0] == u64::from(QUEUE_PROPERTIES))
    {
        Some([_, bits]) if *bits & (PROFILING | ON_DEVICE) == 0 => *bits |= PROFILING,
        Some(_) => return None,
        None => {
            changed = [
                &asked[..asked.len().saturating_sub(1)],
                &[QUEUE_PROPERTIES.into(), PROFILING, 0],
            ]
            .concat()
        }
    }
    Some((asked, changed))
}

pub fn install_hooks() {
    runtime::clCreateCommandQueue::set_hook(Role::Chatter, |context, device, bits, error| {
        let changed = (bits & PROFILING == 0).then(|| {
            cl!(clCreateCommandQueue(
                context,
                device,
                bits | PROFILING,
                error
            ))
        });
        match changed.filter(|queue| *queue != Handle::NULL) {
            Some(queue) => remember(queue, Some(Vec::new())),
            None => remember(
                cl!(clCreateCommandQueue(context, device, bits, error)),
                None,
            ),
        }
    });
    runtime::clCreateCommandQueueWithProperties::set_hook(
        Role::Chatter,
        |context, device, properties, error| {
            let create = |properties| {
                cl!(clCreateCommandQueueWithProperties(
                    context, device, properties, error
                ))
            };
            let lists = guard::run(None, || add_profiling(properties));
            match lists.map(|(asked, changed)| (create(changed.as_ptr()), asked)) {
                Some((queue, asked)) if queue != Handle::NULL => remember(queue, Some(asked)),
                _ => remember(create(properties), None),
            }
        },
    );
    runtime::clGetCommandQueueInfo::set_hook(Role::Chatter, queue_info);
    runtime::clGetEventProfilingInfo::set_hook(
        Role::Chatter,
        |event, name, size, room, size_out| match of_event(event).and_then(asked_of) {
            Some(_) => PROFILING_INFO_NOT_AVAILABLE,
            None => cl!(clGetEventProfilingInfo(event, name, size, room, size_out)),
        },
    );
    runtime::clSetCommandQueueProperty::set_hook(Role::Chatter, |queue, bits, enable, old| {
        let status = cl!(clSetCommandQueueProperty(queue, bits, enable, old));
        if status == SUCCESS && asked_of(queue).is_some() {
            // SAFETY: the runtime has just written there.
            unsafe { old.as_mut() }
                .into_iter()
                .for_each(|old| *old &= !PROFILING);
            (bits & PROFILING != 0).then(|| remember(queue, None));
        }
        status
    });
}

/// Answers `clGetCommandQueueInfo` as if the agent had not added profiling.
fn queue_info(
    queue: Handle,
    name: u32,
    size: usize,
    room: *mut c_void,
    size_out: *mut usize,
) -> i32 {
    let asked = [QUEUE_PROPERTIES, QUEUE_PROPERTIES_ARRAY]
        .contains(&name)
        .then(|| asked_of(queue))
        .flatten();
    let Some(asked) = asked else {
        return cl!(clGetCommandQueueInfo(queue, name, size, room, size_out));
    };
    let mut len = 0;
    let bits = info::<u64>(|size, room, out| {
        cl!(clGetCommandQueueInfo(
            queue,
            QUEUE_PROPERTIES,
            size,
            room,
            out
        ))
    });
    // SAFETY: the program passes the places for an answer.
    let answer = |values: &[u64]| unsafe { runtime::answer(values, size, room, size_out) };
    match (
        cl!(clGetCommandQueueInfo(queue, name, 0, null_mut(), &mut len)),
        bits,
    ) {
        (SUCCESS, Some(bits)) if name == QUEUE_PROPERTIES => answer(&[bits & !PROFILING]),
        (SUCCESS, _) if name == QUEUE_PROPERTIES_ARRAY => answer(&asked),
        _ => cl!(clGetCommandQueueInfo(queue, name, size, room, size_out)),
    }
}
