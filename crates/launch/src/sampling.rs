//! What the user should know of how stacks will be sampled on this machine.

use std::time::Duration;

use lanescope_sys::perf;

use crate::Warning;

/// Warns if samples will come less often than `hz` times a second.
pub fn sampling_warning(hz: u32) -> Option<Warning> {
    let tick = perf::kernel_tick();
    Duration::from_secs(1)
        .checked_div(hz)
        .filter(|period| *period < tick)?;
    let error = perf::obstacle()?;
    let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
    let (cause, fix) = match paranoia
        .ok()
        .and_then(|level| level.trim().parse::<i32>().ok())
    {
        Some(level @ 3..) => (
            format!("kernel.perf_event_paranoid is {level}"),
            "sudo sysctl kernel.perf_event_paranoid=2",
        ),
        _ => (
            format!("perf events are forbidden ({error})"),
            "allow perf_event_open (Docker: --cap-add PERFMON)",
        ),
    };
    let most = tick.as_secs_f64().recip().round();
    Some(Warning {
        message: format!("{cause}, so a timer samples stacks, {most} times a second"),
        fix: format!("{fix}, or ask for no more with --sample={most}"),
    })
}
