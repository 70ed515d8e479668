//! Streamers, which sample at a period, and markers.

use std::sync::Arc;

use lanescope_level_zero::*;

use super::Group;
use super::catalog::TIME_BASED;
use super::report::Source;
use super::stream::{self, Stream};
use crate::engine::Action;
use crate::list::{Events, List};
use crate::memory::Context;
use crate::{Result, implement, objects, out, require};

/// A period is rounded down to whole steps, and is at least one.
const PERIOD_STEP_NS: u32 = 10_000;

struct Streamer {
    context: Arc<Context>,
    group: Arc<Group>,
}

fn append_marker(list: &List, group: &Group, value: u32) -> Result {
    list.check_computes().and(require(
        group.device.overlaps(&list.device),
        ZE_RESULT_ERROR_INVALID_ARGUMENT,
    ))?;
    list.append(
        Action::Marker {
            source: group.source,
            value,
        },
        Events::NONE,
    )
}

implement! {
    zetMetricStreamerOpen(context, device, group, descriptor, event, handle) {
        let context = objects::get(context.0)?;
        let device = objects::get(device.0)?;
        let descriptor = out(descriptor)?;
        let handle = out(handle)?;
        let group = Group::get_for(group, &device, TIME_BASED)?;
        descriptor.samplingPeriod = (descriptor.samplingPeriod / PERIOD_STEP_NS).max(1) * PERIOD_STEP_NS;
        let period_ns = descriptor.samplingPeriod.into();
        let every = &mut descriptor.notifyEveryNReports;
        let stream = Stream::new(&context, vec![group.clone()], Some(period_ns), (event, every))?;
        handle.0 = stream.open(|| objects::add(Arc::new(Streamer { context, group })))?;
        Ok(())
    }
    zetMetricStreamerReadData(streamer, most, size, room) {
        objects::get::<Streamer>(streamer.0)?;
        stream::with(streamer.0, |stream| stream.read(most as usize, size, room))?
    }
    zetMetricStreamerClose(streamer) {
        objects::get::<Streamer>(streamer.0)?;
        stream::close(streamer.0);
        objects::remove::<Streamer>(streamer.0)
    }

    zetCommandListAppendMetricStreamerMarker(list, streamer, value) {
        let list = List::get(list)?;
        let streamer = objects::get::<Streamer>(streamer.0)?;
        require(Arc::ptr_eq(&list.context, &streamer.context), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        require(streamer.group.source == Source::Counters, ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        append_marker(&list, &streamer.group, value)
    }
    zetCommandListAppendMarkerExp(list, group, value) {
        let list = List::get(list)?;
        let group = Group::get(group)?;
        require(group.takes_markers(), ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        append_marker(&list, &group, value)
    }
}
