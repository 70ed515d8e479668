//! What OpenCL's wait lists make queues wait for, and what threads wait for in `clFinish` and
//! `clWaitForEvents`.

use lanescope_format::record::edges::DeviceStream;
use lanescope_format::time::Ticks;

use super::cl;
use super::runtime::{self, Handle, SUCCESS};
use crate::core::{clock, guard, peek};
use crate::sources::shared::api::Role;
use crate::sources::shared::edges;

/// A command's wait list: the number of its events, and their array.
#[derive(Clone, Copy)]
pub struct Waits(pub u32, pub *const Handle);

fn stream_of(queue: Handle) -> DeviceStream {
    DeviceStream {
        device: None,
        stream: queue.0 as u64,
    }
}

/// Notes a command that has been enqueued, in a call that began at `start`. `event` is null, or is
/// where the program has been given the command's event.
pub fn note_command(queue: Handle, Waits(count, waits): Waits, event: *mut Handle, start: Ticks) {
    let waits = peek::slice(waits, count as usize).unwrap_or_default();
    edges::stream_waits(stream_of(queue), start, waits.iter().map(|event| event.0));
    if let Some(event) = peek::value(event) {
        edges::signal(event.0, stream_of(queue));
    }
}

pub fn note_finish(queue: Handle, start: Ticks) {
    edges::stream_synchronized(stream_of(queue), start);
}

pub fn note_wait_for(events: &[Handle]) {
    for event in events {
        edges::event_synchronized(event.0);
    }
}

/// Hooks the functions that give no op, but wait for events or make one.
pub fn install_hooks() {
    fn noted(status: i32, queue: Handle, waits: Waits, event: *mut Handle) -> i32 {
        if status == SUCCESS {
            guard::run((), || note_command(queue, waits, event, clock::now()));
        }
        status
    }
    runtime::clEnqueueMarkerWithWaitList::set_hook(Role::Chatter, |queue, count, waits, event| {
        let status = cl!(clEnqueueMarkerWithWaitList(queue, count, waits, event));
        noted(status, queue, Waits(count, waits), event)
    });
    runtime::clEnqueueMarker::set_hook(Role::Chatter, |queue, event| {
        let status = cl!(clEnqueueMarker(queue, event));
        noted(status, queue, Waits(0, std::ptr::null()), event)
    });
    runtime::clEnqueueWaitForEvents::set_hook(Role::Chatter, |queue, count, waits| {
        let status = cl!(clEnqueueWaitForEvents(queue, count, waits));
        noted(status, queue, Waits(count, waits), std::ptr::null_mut())
    });
    // A user event may get the handle of a command's event that has been released.
    runtime::clCreateUserEvent::set_hook(Role::Chatter, |context, status| {
        let event = cl!(clCreateUserEvent(context, status));
        guard::run((), || edges::forget(event.0));
        event
    });
}
