//! Progress points: marks, the ends of ranges, and the counters of coz.h.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use lanescope_format::causal::{Board, Counter};

use super::{board, delays};
use crate::core::{guard, life_cycle};
use crate::hook::libraries::Library;

/// Counts a visit to a progress point.
pub fn visit(board: &Board, name: &[u8]) {
    delays::pay();
    let point = board
        .points
        .find_or_add(name)
        .and_then(|index| board.points.get(index));
    point.inspect(|point| _ = point.visits.count.fetch_add(1, Relaxed));
}

/// Counts the beginning of a range. Returns what [`depart`] needs, which is never 0 for a range
/// that counts.
pub fn arrive(board: &Board, name: &[u8]) -> u32 {
    delays::pay();
    let index = board.points.find_or_add(name);
    index
        .and_then(|index| board.points.get(index))
        .inspect(|point| _ = point.arrivals.count.fetch_add(1, Relaxed));
    index.map_or(0, |index| index as u32 + 1)
}

/// Counts the end of a range.
pub fn depart(board: &Board, arrived: u32) {
    delays::pay();
    let point = arrived
        .checked_sub(1)
        .and_then(|index| board.points.get(index as usize));
    point.inspect(|point| _ = point.departures.count.fetch_add(1, Relaxed));
}

/// Returns a progress point's counter for coz.h, which looks for this function and does nothing
/// with a null.
///
/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn _coz_get_counter(
    kind: c_int,
    name: *const c_char,
) -> Option<&'static Counter> {
    type Original = unsafe extern "C" fn(c_int, *const c_char) -> Option<&'static Counter>;
    // SAFETY: coz.h passes a C string, and the original is coz's function of this name.
    guard::run(None, || unsafe {
        let Some(board) = life_cycle::session().and_then(|_| board()) else {
            return Library::NEXT.symbol::<Original>(c"_coz_get_counter")?(kind, name);
        };
        let point = board.points.get(
            board
                .points
                .find_or_add(CStr::from_ptr(name.as_ref()?).to_bytes())?,
        )?;
        [&point.visits, &point.arrivals, &point.departures]
            .get(usize::try_from(kind).ok()?.checked_sub(1)?)
            .copied()
    })
}
