//! Calculates values from raw data, either on the device or, by way of exported data, anywhere.

use std::collections::BTreeMap;

use lanescope_level_zero::*;

use super::Group;
use super::catalog::{STALL_IP, TRACER_BASED};
use super::report::{Formula, Report, Source};
use crate::device::Driver;
use crate::{
    Result, array, at, enumerate, give_bytes, implement, lock, objects, out, require, settings,
};

const MAX_SETS: usize = 16;

/// All that a calculation needs. Exported data is this as a line of JSON, and then the raw data.
#[derive(serde::Serialize, serde::Deserialize)]
struct Recipe {
    source: u64,
    sets: usize,
    hertz: u64,
    formulas: Vec<Formula>,
}

struct Calculated {
    sets: Vec<Vec<zet_typed_value_t>>,
    has_gap: bool,
}

impl Recipe {
    fn of(group: zet_metric_group_handle_t) -> Result<Self> {
        let group = Group::get(group)?;
        require(
            group.sampling != TRACER_BASED,
            ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        )?;
        let formulas = lock(&group.metrics)
            .iter()
            .map(|metric| metric.formula)
            .collect();
        let sets = group.device.units().len();
        let hertz = settings::get().hertz;
        Ok(Self {
            source: group.source as u64,
            sets,
            hertz,
            formulas,
        })
    }

    fn reports(&self, raw: &[u8]) -> Result<Vec<Report>> {
        let reports = Report::parse_all(raw, self.sets)?;
        let are_ours = reports
            .iter()
            .all(|report| report.source as u64 == self.source);
        require(are_ours, ZE_RESULT_ERROR_INVALID_ARGUMENT).map(|()| reports)
    }

    /// Calculates the values, leaving out the first `skipped` reports of each set.
    fn calculate(
        &self,
        kind: zet_metric_group_calculation_type_t,
        raw: &[u8],
        skipped: u32,
    ) -> Result<Calculated> {
        let is_maximum = kind == ZET_METRIC_GROUP_CALCULATION_TYPE_MAX_METRIC_VALUES;
        let is_known = is_maximum || kind == ZET_METRIC_GROUP_CALCULATION_TYPE_METRIC_VALUES;
        require(is_known, ZE_RESULT_ERROR_INVALID_ENUMERATION)?;
        let are_stalls = self.source == Source::Stalls as u64;
        require(
            !(are_stalls && is_maximum),
            ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        )?;
        let reports = self.reports(raw)?;
        let values_of = |set: usize| {
            let own = reports
                .iter()
                .filter(|report| report.set == set)
                .skip(skipped as usize)
                .copied();
            let rows = if are_stalls {
                sum_by_instruction(own)
            } else {
                own.collect()
            };
            let apply = |row| {
                self.formulas
                    .iter()
                    .map(move |formula| formula.apply(row, self.hertz, is_maximum))
            };
            rows.iter().flat_map(apply).collect()
        };
        let has_gap = reports.iter().any(|report| report.follows_gap);
        Ok(Calculated {
            sets: (0..self.sets).map(values_of).collect(),
            has_gap,
        })
    }
}

fn sum_by_instruction(reports: impl Iterator<Item = Report>) -> Vec<Report> {
    let mut sums = BTreeMap::new();
    for report in reports {
        let add = |sum: &mut Report| {
            let pairs = sum.counts.iter_mut().zip(report.counts).skip(STALL_IP + 1);
            pairs.for_each(|(sum, count)| *sum = sum.wrapping_add(count));
        };
        sums.entry(report.counts[STALL_IP])
            .and_modify(add)
            .or_insert(report);
    }
    sums.into_values().collect()
}

/// Gives items that come in sets, in the idiom of two calls: the sets' sizes, and all their items
/// in one row.
pub fn give_sets<T: Copy>(
    sets: &[Vec<T>],
    (set_count, sizes): (*mut u32, *mut u32),
    (total, items): (*mut u32, *mut T),
) -> Result {
    let wanted_sets = if *at(set_count)? == 0 {
        sets.len()
    } else {
        *at(set_count)? as usize
    };
    let all: Vec<T> = sets.iter().take(wanted_sets).flatten().copied().collect();
    enumerate(total, items, all.len(), |index, item| *item = all[index])?;
    let total = *at(total)? as usize;
    enumerate(set_count, sizes, sets.len(), |index, size| {
        let before: usize = sets[..index].iter().map(Vec::len).sum();
        *size = sets[index].len().min(total.saturating_sub(before)) as u32;
    })
}

impl Calculated {
    fn give(
        &self,
        sets: (*mut u32, *mut u32),
        values: (*mut u32, *mut zet_typed_value_t),
    ) -> Result {
        let is_question = *at(values.0)? == 0 || values.1.is_null();
        give_sets(&self.sets, sets, values)?;
        require(is_question || !self.has_gap, ZE_RESULT_WARNING_DROPPED_DATA)
    }
}

implement! {
    zetMetricGroupCalculateMetricValues(group, kind, size, raw, count, values) {
        let recipe = Recipe::of(group)?;
        // As in Intel's driver, the data of several tiles needs the function for sets.
        require(recipe.sets == 1, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        recipe.calculate(kind, array(raw, size)?, 0)?.give((&mut 0, std::ptr::null_mut()), (count, values))
    }
    zetMetricGroupCalculateMultipleMetricValuesExp(group, kind, size, raw, set_count, total, sizes, values) {
        Recipe::of(group)?.calculate(kind, array(raw, size)?, 0)?.give((set_count, sizes), (total, values))
    }
    zetMetricGroupGetExportDataExp(group, raw, raw_size, size, room) {
        let recipe = Recipe::of(group)?;
        let raw = array(raw, raw_size)?;
        let size = out(size)?;
        recipe.reports(raw)?;
        let line = serde_json::to_vec(&recipe).or(Err(ZE_RESULT_ERROR_UNKNOWN))?;
        let exported = [&line, &b"\n"[..], raw].concat();
        require(*size == 0 || room.is_null() || *size >= exported.len(), ZE_RESULT_ERROR_INVALID_SIZE)?;
        give_bytes(size, room, &exported)
    }
    zetMetricGroupCalculateMetricExportDataExp(
        driver, kind, size, exported, descriptor, set_count, total, sizes, values
    ) {
        objects::get::<Driver>(driver.0)?;
        let mut parts = array(exported, size)?.splitn(2, |byte| *byte == b'\n');
        let recipe = parts.next().and_then(|line| serde_json::from_slice::<Recipe>(line).ok());
        let (recipe, raw) =
            recipe.filter(|recipe| recipe.sets <= MAX_SETS).zip(parts.next()).ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        recipe.calculate(kind, raw, at(descriptor)?.rawReportSkipCount)?.give((set_count, sizes), (total, values))
    }
}
