//! What Level Zero's events and fences make queues and immediate lists wait for.
//!
//! A command of an immediate list waits and signals as it is appended. A regular list does so at
//! each submission, and there it counts as one piece of work: all its waits come before its first
//! command, and all its signals after its last.

use lanescope_format::record::edges::DeviceStream;
use lanescope_format::time::Ticks;
use lanescope_level_zero::*;

use super::Tracker;
use crate::sources::level_zero::commands::{NO_EVENT, Waits};
use crate::sources::shared::edges;

/// The events that the commands of a regular list wait for and signal.
#[derive(Clone, Default)]
pub struct ListEvents {
    awaited: Vec<usize>,
    signalled: Vec<usize>,
}

/// Returns the stream that the ops of a queue or an immediate list with this handle are on.
pub fn stream_of(handle: usize) -> DeviceStream {
    DeviceStream {
        device: None,
        stream: handle as u64,
    }
}

impl Tracker {
    /// Notes the events of a command that is being appended, in a call that began at `start`.
    pub fn note_events(
        &mut self,
        handle: ze_command_list_handle_t,
        signal: ze_event_handle_t,
        waits: Waits,
        start: Ticks,
    ) {
        let signal = (signal != NO_EVENT).then_some(signal.0);
        if signal.is_none() && waits.0 == 0 {
            return;
        }
        let is_capturing = self.is_capturing(handle);
        match self.lists.get_mut(&handle).filter(|_| !is_capturing) {
            None => signal.into_iter().for_each(edges::forget),
            Some(list) if list.is_immediate => {
                edges::stream_waits(stream_of(handle.0), start, waits.handles());
                signal.inspect(|event| edges::signal(*event, stream_of(handle.0)));
            }
            Some(list) => {
                list.events.awaited.extend(waits.handles());
                list.events.signalled.extend(signal);
            }
        }
    }

    /// Notes the events of regular lists that are being submitted, in a call that began at `start`.
    pub fn note_submitted_events(
        &self,
        stream: DeviceStream,
        handles: &[ze_command_list_handle_t],
        start: Ticks,
    ) {
        for list in handles.iter().filter_map(|handle| self.lists.get(handle)) {
            let ListEvents { awaited, signalled } = &list.events;
            // Signals come first, so that a wait for one of the list's own events gives no edge.
            for event in signalled {
                edges::signal(*event, stream);
            }
            edges::stream_waits(stream, start, awaited.iter().copied());
        }
    }
}
