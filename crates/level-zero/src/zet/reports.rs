//! Raw reports, and the values that the driver calculates from them.

use std::ptr::{null, null_mut};

use super::api::{bytes, call, split};
use super::error::gave;
use super::{Driver, MetricGroup, Result};
use crate::*;

/// A metric's value, or a parameter's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    F32(f32),
    F64(f64),
    Bool(bool),
    /// A value of this `ZET_VALUE_TYPE_`, which `zet_value_t` has no member for.
    Other(zet_value_type_t),
}

/// What to work out from reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Calculation {
    /// What was measured.
    Values = ZET_METRIC_GROUP_CALCULATION_TYPE_METRIC_VALUES,
    /// The most that each metric could have been.
    Maxima = ZET_METRIC_GROUP_CALCULATION_TYPE_MAX_METRIC_VALUES,
}

/// What a streamer or a query gave, in the driver's own format.
#[derive(Clone, Debug)]
pub struct Reports {
    pub(super) group: MetricGroup,
    pub(super) bytes: Vec<u8>,
    pub(super) has_dropped: bool,
}

/// Values, report after report, each in the order of [`MetricGroup::metrics`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Calculated {
    /// A set for each sub-device.
    pub sets: Vec<Vec<Value>>,
    /// Whether a buffer overflowed, so that reports are missing.
    pub has_dropped: bool,
}

/// Reports with all that a driver needs to calculate them on another machine.
#[derive(Clone, Debug)]
pub struct ExportData(Vec<u8>);

impl Value {
    /// Reads the member that the type names. `raw` must have begun as zeros.
    pub(super) fn from_raw(value_type: zet_value_type_t, raw: zet_value_t) -> Self {
        // SAFETY: all its bytes are set, and any bits are a valid number.
        unsafe {
            match value_type {
                ZET_VALUE_TYPE_UINT8 => Self::U8(raw.ui32 as u8),
                ZET_VALUE_TYPE_UINT16 => Self::U16(raw.ui32 as u16),
                ZET_VALUE_TYPE_UINT32 => Self::U32(raw.ui32),
                ZET_VALUE_TYPE_UINT64 => Self::U64(raw.ui64),
                ZET_VALUE_TYPE_FLOAT32 => Self::F32(raw.fp32),
                ZET_VALUE_TYPE_FLOAT64 => Self::F64(raw.fp64),
                ZET_VALUE_TYPE_BOOL8 => Self::Bool(raw.b8 != 0),
                other => Self::Other(other),
            }
        }
    }

    pub(super) fn to_raw(self) -> zet_value_t {
        let mut raw = zet_value_t::default();
        match self {
            Self::F32(value) => raw.fp32 = value,
            Self::F64(value) => raw.fp64 = value,
            integer => raw.ui64 = integer.as_u64().unwrap_or(0),
        }
        raw
    }

    /// Returns the value if it is an integer or a flag.
    pub fn as_u64(self) -> Option<u64> {
        match self {
            Self::U8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::U64(value) => Some(value),
            Self::Bool(value) => Some(value.into()),
            Self::F32(_) | Self::F64(_) | Self::Other(_) => None,
        }
    }

    /// Returns the value as a real number, or NaN if it is of an unknown type.
    pub fn as_f64(self) -> f64 {
        match self {
            Self::F32(value) => value.into(),
            Self::F64(value) => value,
            other => other.as_u64().map_or(f64::NAN, |value| value as f64),
        }
    }
}

/// Runs a calculation in two calls. `get` takes the numbers of sets and of values, and then where
/// to put each set's length and the values.
fn calculate(
    get: impl Fn(*mut u32, *mut u32, *mut u32, *mut zet_typed_value_t) -> Result<()>,
) -> Result<Calculated> {
    let mut sets = 0;
    let mut total = 0;
    let mut has_dropped = gave(
        ZE_RESULT_WARNING_DROPPED_DATA,
        get(&mut sets, &mut total, null_mut(), null_mut()),
    )?;
    let mut lengths = vec![0; sets as usize];
    let mut values = vec![zet_typed_value_t::default(); total as usize];
    if sets > 0 && total > 0 {
        let result = get(
            &mut sets,
            &mut total,
            lengths.as_mut_ptr(),
            values.as_mut_ptr(),
        );
        has_dropped |= gave(ZE_RESULT_WARNING_DROPPED_DATA, result)?;
    }
    lengths.truncate(sets as usize);
    let values = values
        .iter()
        .take(total as usize)
        .map(|typed| Value::from_raw(typed.type_, typed.value));
    Ok(Calculated {
        sets: split(values, &lengths),
        has_dropped,
    })
}

impl Reports {
    /// Reports that were saved from [`Self::bytes`].
    ///
    /// # Safety
    /// They must be whole and of this group: drivers trust the offsets in them.
    pub unsafe fn from_bytes(group: &MetricGroup, bytes: Vec<u8>) -> Self {
        Self {
            group: group.clone(),
            bytes,
            has_dropped: false,
        }
    }

    /// Returns the raw bytes, which are empty if there was nothing to read.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether the read said that a buffer had overflowed. A calculation may be the first to say
    /// so.
    pub fn has_dropped(&self) -> bool {
        self.has_dropped
    }

    fn unless_empty(&self, calculate: impl FnOnce() -> Result<Calculated>) -> Result<Calculated> {
        let calculated = if self.bytes.is_empty() {
            Calculated::default()
        } else {
            calculate()?
        };
        Ok(Calculated {
            has_dropped: calculated.has_dropped || self.has_dropped,
            ..calculated
        })
    }

    /// Calculates the values as one set, for a device that has no sub-devices.
    pub fn calculate(&self, what: Calculation) -> Result<Calculated> {
        let group = &self.group;
        let size = self.bytes.len();
        let data = self.bytes.as_ptr();
        self.unless_empty(|| {
            calculate(|sets, total, lengths, values| {
                let result = call!(
                    group.api(),
                    zetMetricGroupCalculateMetricValues(
                        group.raw(),
                        what as u32,
                        size,
                        data,
                        total,
                        values
                    )
                );
                // SAFETY: `calculate` passes its own two counts, and null or room for the length of
                // each set.
                unsafe {
                    *sets = 1;
                    lengths
                        .as_mut()
                        .into_iter()
                        .for_each(|length| *length = *total);
                }
                result
            })
        })
    }

    /// Calculates the values, in a set for each sub-device.
    pub fn calculate_sets(&self, what: Calculation) -> Result<Calculated> {
        let group = self.group.raw();
        let what = what as u32;
        let size = self.bytes.len();
        let data = self.bytes.as_ptr();
        self.unless_empty(|| {
            calculate(|sets, total, lengths, values| {
                call!(
                    self.group.api(),
                    zetMetricGroupCalculateMultipleMetricValuesExp(
                        group, what, size, data, sets, total, lengths, values
                    )
                )
            })
        })
    }

    /// Packs the reports with the group's definition.
    pub fn export(&self) -> Result<ExportData> {
        let group = &self.group;
        let len = self.bytes.len();
        let data = self.bytes.as_ptr();
        bytes(|size, to| {
            call!(
                group.api(),
                zetMetricGroupGetExportDataExp(group.raw(), data, len, size, to)
            )
        })
        .map(ExportData)
    }
}

impl ExportData {
    /// Data that was saved from [`Self::bytes`].
    ///
    /// # Safety
    /// It must be whole: drivers trust the offsets in it.
    pub unsafe fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    /// Returns the bytes to save.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Calculates a set of values for each sub-device, without the first `skip` reports. It needs
    /// no device.
    pub fn calculate(&self, driver: &Driver, what: Calculation, skip: u32) -> Result<Calculated> {
        let what = what as u32;
        let size = self.0.len();
        let data = self.0.as_ptr();
        calculate(|sets, total, lengths, values| {
            let stype = ZET_STRUCTURE_TYPE_METRIC_CALCULATE_EXP_DESC;
            let how = &mut zet_metric_calculate_exp_desc_t {
                stype,
                pNext: null(),
                rawReportSkipCount: skip,
            };
            call!(
                driver.api(),
                zetMetricGroupCalculateMetricExportDataExp(
                    driver.raw(),
                    what,
                    size,
                    data,
                    how,
                    sets,
                    total,
                    lengths,
                    values
                )
            )
        })
    }
}
