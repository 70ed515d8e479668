//! The flags of `record` that say what is sampled.

use clap::{ValueEnum, value_parser};
use lanescope_format::settings::Options;
use lanescope_format::settings::sampling::{
    DEFAULT_USAGE_HZ, MAX_HZ, MAX_USAGE_HZ, ThreadChoice, Window,
};
use lanescope_model::units::parse_duration;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Sample the call stack of every thread, this many times a second [default: 1000]
    #[arg(long, value_name = "HZ", num_args = 0..=1, require_equals = true, default_missing_value = "1000")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_HZ)))]
    sample: Option<u32>,
    /// Which time is sampled
    #[arg(long, value_enum, value_name = "TIME", default_value_t = Time::Real, requires = "sample")]
    sample_time: Time,
    /// Begin sampling this long after each process starts, such as 1.5s
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "sample")]
    sample_delay: Option<i64>,
    /// Sample each process for this long
    #[arg(long, value_name = "TIME", value_parser = parse_length, requires = "sample")]
    sample_duration: Option<i64>,
    /// Sample only these threads, such as 0,2-5; each process's are numbered from 0 as they start
    #[arg(long, value_name = "LIST", requires = "sample")]
    sample_threads: Option<ThreadChoice>,
    /// Record each process's CPU use and memory as counters; --sample does so too [default: 10]
    #[arg(long, value_name = "HZ", num_args = 0..=1, require_equals = true, default_missing_value = "10")]
    #[arg(value_parser = value_parser!(u32).range(0..=i64::from(MAX_USAGE_HZ)))]
    usage: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Time {
    /// On the CPU and off it
    Real,
    /// Only on the CPU
    Cpu,
}

fn parse_length(text: &str) -> Result<i64, String> {
    Some(parse_duration(text)?)
        .filter(|nanos| *nanos > 0)
        .ok_or_else(|| "give a time above 0".into())
}

impl Arguments {
    /// Returns the default options, with what these flags set.
    pub fn options(&self) -> Options {
        let nanos = |time: Option<i64>| time.unwrap_or(0) as u64;
        Options {
            sample_hz: self.sample.unwrap_or(0),
            sample_off_cpu: self.sample_time == Time::Real,
            sample_window: Window {
                delay_ns: nanos(self.sample_delay),
                duration_ns: nanos(self.sample_duration),
            },
            sample_threads: self.sample_threads.unwrap_or_default(),
            usage_hz: self
                .usage
                .or(self.sample.map(|_| DEFAULT_USAGE_HZ))
                .unwrap_or(0),
            ..Options::default()
        }
    }
}
