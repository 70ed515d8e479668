//! What can be appended to a list.

use std::ffi::c_void;

use lanescope_level_zero::*;

use crate::device::MAX_PATTERN_BYTES;
use crate::engine::{Action, Area};
use crate::list::{Events, List};
use crate::memory::{Context, Image};
use crate::module::{self, Kernel};
use crate::work::Launch;
use crate::{Result, array, at, implement, lock, objects, require};

/// Appends a kernel. With no `block`, it has the kernel's own group size.
fn launch(
    list: ze_command_list_handle_t,
    kernel: ze_kernel_handle_t,
    groups: &ze_group_count_t,
    block: Option<[u32; 3]>,
    events: Events,
) -> Result {
    let list = List::get(list)?;
    let kernel = objects::get::<Kernel>(kernel.0)?;
    list.check_computes().and(require(
        kernel.is_in(&list.context),
        ZE_RESULT_ERROR_INVALID_ARGUMENT,
    ))?;
    let grid = [groups.groupCountX, groups.groupCountY, groups.groupCountZ];
    let [groups, group_size] = [grid, block.unwrap_or(*lock(&kernel.block))].map(|sides| {
        sides
            .into_iter()
            .map(u64::from)
            .fold(1, u64::saturating_mul)
    });
    list.append(
        Action::Kernel(Launch {
            program: kernel.program.clone(),
            groups,
            group_size,
        }),
        events,
    )
}

/// Returns the box of this `extent` at `origin`, in memory that has these `pitches`.
fn area(
    context: &Context,
    base: *const c_void,
    origin: [usize; 3],
    extent: [usize; 3],
    pitches: [usize; 2],
) -> Result<Area> {
    let offset = |[x, y, z]: [usize; 3]| x + y * pitches[0] + z * pitches[1];
    let end = offset(origin)
        + offset([
            extent[0],
            extent[1].saturating_sub(1),
            extent[2].saturating_sub(1),
        ]);
    Ok(Area {
        start: base.expose_provenance() + offset(origin),
        pitches,
        _block: context.block_of(base, end)?,
    })
}

fn linear(context: &Context, start: *const c_void, bytes: usize) -> Result<Area> {
    area(context, start, [0; 3], [bytes, 1, 1], [0; 2])
}

fn copy(
    list: &List,
    to: *mut c_void,
    (context, from): (&Context, *const c_void),
    bytes: usize,
    events: Events,
) -> Result {
    let from = linear(context, from, bytes)?;
    let to = linear(&list.context, to, bytes)?;
    require(
        from.start.abs_diff(to.start) >= bytes,
        ZE_RESULT_ERROR_OVERLAPPING_REGIONS,
    )?;
    list.append(
        Action::Copy {
            from,
            to,
            extent: [bytes, 1, 1],
        },
        events,
    )
}

fn fill(
    list: ze_command_list_handle_t,
    to: *mut c_void,
    pattern: &[u8],
    bytes: usize,
    events: Events,
) -> Result {
    let list = List::get(list)?;
    require(
        pattern.len().is_power_of_two() && pattern.len() <= MAX_PATTERN_BYTES,
        ZE_RESULT_ERROR_INVALID_SIZE,
    )?;
    list.append(
        Action::Fill {
            to: linear(&list.context, to, bytes)?,
            pattern: pattern.into(),
            bytes,
        },
        events,
    )
}

/// Returns a region of an image, and its extent. A null region is the whole image.
fn image_area(
    image: ze_image_handle_t,
    region: *const ze_image_region_t,
) -> Result<(Area, [usize; 3])> {
    let image = objects::get::<Image>(image.0)?;
    let region = at(region).copied().unwrap_or(image.whole);
    let whole = image.whole;
    let pixel = image.pixel_bytes;
    let [origin, size, limit] = [
        [region.originX, region.originY, region.originZ],
        [region.width, region.height.max(1), region.depth.max(1)],
        [whole.width, whole.height, whole.depth],
    ]
    .map(|[x, y, z]| [x as usize * pixel, y as usize, z as usize]);
    require(
        (0..3).all(|axis| origin[axis] + size[axis] <= limit[axis]),
        ZE_RESULT_ERROR_INVALID_SIZE,
    )?;
    let pitches = [limit[0], limit[0] * limit[1]];
    let start = image.block.start + origin[0] + origin[1] * pitches[0] + origin[2] * pitches[1];
    Ok((
        Area {
            start,
            pitches,
            _block: Some(image.block.clone()),
        },
        size,
    ))
}

/// Returns an area with no gaps between its rows.
fn packed(list: &List, start: *const c_void, extent: [usize; 3]) -> Result<Area> {
    area(
        &list.context,
        start,
        [0; 3],
        extent,
        [extent[0], extent[0] * extent[1]],
    )
}

fn copy_images(
    list: ze_command_list_handle_t,
    to: (Area, [usize; 3]),
    from: (Area, [usize; 3]),
    events: Events,
) -> Result {
    require(to.1 == from.1, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    List::get(list)?.append(
        Action::Copy {
            from: from.0,
            to: to.0,
            extent: to.1,
        },
        events,
    )
}

implement! {
    zeCommandListAppendLaunchKernel(list, kernel, groups, signal, count, waits) {
        launch(list, kernel, at(groups)?, None, Events(signal, count, waits))
    }
    zeCommandListAppendLaunchCooperativeKernel(list, kernel, groups, signal, count, waits) {
        launch(list, kernel, at(groups)?, None, Events(signal, count, waits))
    }
    zeCommandListAppendLaunchKernelIndirect(list, kernel, groups, signal, count, waits) {
        launch(list, kernel, at(groups)?, None, Events(signal, count, waits))
    }
    zeCommandListAppendLaunchKernelWithParameters(list, kernel, groups, _, signal, count, waits) {
        launch(list, kernel, at(groups)?, None, Events(signal, count, waits))
    }
    zeCommandListAppendLaunchKernelWithArguments(list, kernel, groups, size, _, _, signal, count, waits) {
        let block = [size.groupSizeX, size.groupSizeY, size.groupSizeZ];
        module::check_block(block)?;
        launch(list, kernel, &groups, Some(block), Events(signal, count, waits))
    }

    zeCommandListAppendMemoryCopy(list, to, from, bytes, signal, count, waits) {
        let list = List::get(list)?;
        copy(&list, to, (&list.context, from), bytes, Events(signal, count, waits))
    }
    zeCommandListAppendMemoryCopyFromContext(list, to, context, from, bytes, signal, count, waits) {
        let list = List::get(list)?;
        let context = objects::get::<Context>(context.0)?;
        copy(&list, to, (&context, from), bytes, Events(signal, count, waits))
    }
    zeCommandListAppendMemoryCopyRegion(
        list, to, to_region, to_row, to_slice, from, region, row, slice, signal, count, waits
    ) {
        let list = List::get(list)?;
        let extent_of =
            |region: &ze_copy_region_t| [region.width, region.height, region.depth.max(1)].map(|side| side as usize);
        let extent = extent_of(at(region)?);
        require(extent == extent_of(at(to_region)?), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let within = |base, region: &ze_copy_region_t, pitches: [u32; 2]| {
            let origin = [region.originX, region.originY, region.originZ].map(|side| side as usize);
            area(&list.context, base, origin, extent, pitches.map(|pitch| pitch as usize))
        };
        let from = within(from, at(region)?, [row, slice])?;
        let to = within(to, at(to_region)?, [to_row, to_slice])?;
        list.append(Action::Copy { from, to, extent }, Events(signal, count, waits))
    }
    zeCommandListAppendMemoryFill(list, to, pattern, pattern_bytes, bytes, signal, count, waits) {
        fill(list, to, array(pattern.cast(), pattern_bytes)?, bytes, Events(signal, count, waits))
    }
    zeCommandListAppendMemoryFillWithParameters(list, to, pattern, pattern_bytes, bytes, _, signal, count, waits) {
        fill(list, to, array(pattern.cast(), pattern_bytes)?, bytes, Events(signal, count, waits))
    }
    zeCommandListAppendImageCopy(list, to, from, signal, count, waits) {
        let whole = std::ptr::null();
        copy_images(list, image_area(to, whole)?, image_area(from, whole)?, Events(signal, count, waits))
    }
    zeCommandListAppendImageCopyRegion(list, to, from, to_region, region, signal, count, waits) {
        copy_images(list, image_area(to, to_region)?, image_area(from, region)?, Events(signal, count, waits))
    }
    zeCommandListAppendImageCopyToMemory(list, to, image, region, signal, count, waits) {
        let (list, (from, extent)) = (List::get(list)?, image_area(image, region)?);
        list.append(
            Action::Copy { from, to: packed(&list, to, extent)?, extent },
            Events(signal, count, waits),
        )
    }
    zeCommandListAppendImageCopyFromMemory(list, image, from, region, signal, count, waits) {
        let (list, (to, extent)) = (List::get(list)?, image_area(image, region)?);
        list.append(
            Action::Copy { from: packed(&list, from, extent)?, to, extent },
            Events(signal, count, waits),
        )
    }
    zeCommandListAppendMemoryPrefetch(list, start, bytes) {
        linear(&List::get(list)?.context, start, bytes).map(drop)
    }
    zeCommandListAppendMemAdvise(list, _, start, bytes, _) {
        linear(&List::get(list)?.context, start, bytes).map(drop)
    }

    zeCommandListAppendBarrier(list, signal, count, waits) {
        List::get(list)?.append(Action::Barrier, Events(signal, count, waits))
    }
    zeCommandListAppendMemoryRangesBarrier(list, _, _, _, signal, count, waits) {
        List::get(list)?.append(Action::Barrier, Events(signal, count, waits))
    }
    zeCommandListAppendWaitOnEvents(list, count, waits) {
        at(waits)?;
        List::get(list)?.append(Action::Nothing, Events(ze_event_handle_t::NULL, count, waits))
    }
    zeCommandListAppendSignalEvent(list, event) {
        let list = List::get(list)?;
        list.event(event).and_then(|_| list.append(Action::Nothing, Events(event, 0, std::ptr::null_mut())))
    }
    zeCommandListAppendEventReset(list, event) {
        let list = List::get(list)?;
        let event = list.event(event)?;
        require(!event.is_counter_based(), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        list.append(Action::Reset(event.signal()), Events::NONE)
    }
    zeCommandListAppendWriteGlobalTimestamp(list, to, signal, count, waits) {
        let list = List::get(list)?;
        list.append(
            Action::WriteClock(linear(&list.context, to.cast(), size_of::<u64>())?),
            Events(signal, count, waits),
        )
    }
    zeCommandListAppendQueryKernelTimestamps(list, number, events, to, offsets, signal, count, waits) {
        let list = List::get(list)?;
        let bytes = size_of::<ze_kernel_timestamp_result_t>();
        list.check_computes().and(at(to))?;
        let pair = |(index, event): (usize, &ze_event_handle_t)| {
            let event = list.event(*event)?;
            let offset = if offsets.is_null() { index * bytes } else { *at(offsets.wrapping_add(index))? };
            event
                .check_has_stamps()
                .and(linear(&list.context, to.wrapping_byte_add(offset), bytes))
                .map(|to| (event.signal(), to))
        };
        let pairs = array(events, number as usize)?.iter().enumerate().map(pair).collect::<Result<_>>()?;
        list.append(Action::WriteStamps(pairs), Events(signal, count, waits))
    }
}
