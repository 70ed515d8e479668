//! Puts a streamer's reports on the host's clock.

use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::time::Nanos;
use lanescope_level_zero::zet::{MetricClock, Obstacle, Value};
use lanescope_level_zero::*;

use super::Target;
use super::choice::ChosenGroup;
use crate::core::recorder;
use crate::sources::level_zero::clock::{DeviceClock, sample_clock};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::metrics;

const IMPLAUSIBLE: &str = "metric samples had a time from before sampling began";
/// The most bits of a report's stamp that are trusted, since it may have fewer than the counter
/// that it comes from. This many last a minute or so.
const MAX_STAMP_BITS: u32 = 30;
/// How far the two clocks may seem to disagree.
const SLACK_NS: i64 = 10_000_000;

pub struct Timeline {
    clock: DeviceClock,
    hertz: u64,
    /// The group's ticks in one of the device's, if the driver cannot read the group's own counter.
    ratio: Option<u64>,
    began: Nanos,
}

fn sample(target: &Target, chosen: &ChosenGroup, ratio: Option<u64>) -> Option<(u64, i64)> {
    sample_clock(|| match ratio {
        None => chosen.group.host_and_metric_timestamps().ok(),
        Some(ratio) => {
            let mut host = 0;
            let mut ticks = 0;
            (ze!(zeDeviceGetGlobalTimestamps(
                target.handle,
                &mut host,
                &mut ticks
            )) == ZE_RESULT_SUCCESS)
                .then(|| (host, ticks.wrapping_mul(ratio)))
        }
    })
}

impl Timeline {
    pub fn new(target: &Target, chosen: &ChosenGroup) -> Result<Self, Obstacle> {
        let start = || {
            chosen.position_of(ZET_METRIC_TYPE_TIMESTAMP)?;
            let device = target
                .device()
                .properties()
                .ok()
                .filter(|device| device.timerResolution > 0)?;
            let of_device = MetricClock {
                hertz: device.timerResolution,
                valid_bits: device.timestampValidBits.into(),
            };
            let MetricClock { hertz, valid_bits } = chosen
                .group
                .clock()
                .ok()
                .filter(|clock| clock.hertz > 0)
                .unwrap_or(of_device);
            let ratio = ((hertz + of_device.hertz / 2) / of_device.hertz).max(1);
            let ratio = sample(target, chosen, None).is_none().then_some(ratio);
            let (reading, ns) = sample(target, chosen, ratio)?;
            // Intel's drivers of 2024 give the group far too few bits on Xe2, through an overflow.
            let valid_bits = valid_bits.max(of_device.valid_bits);
            let bits = if valid_bits == 0 {
                MAX_STAMP_BITS
            } else {
                (valid_bits as u32).min(MAX_STAMP_BITS)
            };
            Some(Self {
                clock: DeviceClock::new(hertz as f64, bits, bits, reading, ns),
                hertz,
                ratio,
                began: Nanos(ns),
            })
        };
        let cause = "its reports have no time that can be put on the host's clock";
        start().ok_or_else(|| Obstacle {
            cause: cause.into(),
            fix: "update the driver".into(),
        })
    }

    pub fn record<'a>(
        &mut self,
        target: &Target,
        chosen: &ChosenGroup,
        period: Duration,
        reports: impl Iterator<Item = &'a [Value]>,
    ) {
        if let Some((reading, ns)) = sample(target, chosen, self.ratio) {
            self.clock.add_sample(reading, ns);
        }
        let now = Nanos::now();
        let hertz = u128::from(self.hertz);
        let began = self.began;
        let ticks = |ns: u64| ((u128::from(ns) * hertz + 500_000_000) / 1_000_000_000) as u64;
        let mut implausible = 0;
        for report in reports {
            let times = chosen.stretch(report).and_then(|(begin, duration)| {
                let end = begin.wrapping_add(duration.unwrap_or(period.as_nanos() as u64));
                self.clock.place([begin, end].map(ticks), now.0, |start| {
                    start >= began.0 - SLACK_NS
                })
            });
            match times {
                Some([start, end]) => metrics::write_sample(
                    target.number,
                    Nanos(start),
                    Nanos(end),
                    &chosen.values(report),
                ),
                None => implausible += 1,
            }
        }
        recorder::count_loss(LossCode::MetricsMissing, IMPLAUSIBLE, implausible);
    }
}
