//! Finds out whether Level Zero's variables for metrics and debugging can be set for a program.
//!
//! Where Intel's driver cannot honour one, it hides its devices, and the program would fail. A
//! driver reads them once, so each is tried in a child process.

use std::process::{Command, Stdio};

use lanescope_format::settings::Options;
use lanescope_format::settings::environment::{ZE_DEBUGGING, ZE_METRICS};
use lanescope_format::settings::metrics::Request;
use lanescope_level_zero::zet::{self, Api};
use serde::{Deserialize, Serialize};

/// How long a child may take before its driver is given up as hung.
const PATIENCE_SECONDS: u32 = 30;

/// How many devices there are, and how many of them can do each thing.
#[derive(Default, Serialize, Deserialize)]
struct Census {
    devices: usize,
    with_metrics: usize,
    attachable: usize,
}

/// Prints what the devices can do under this process's variables. This is the child's part, run as
/// `lanescope devices --try-level-zero`.
pub fn print_census() {
    // SAFETY: `alarm` touches no memory. Its signal ends this process if the driver hangs.
    unsafe { libc::alarm(PATIENCE_SECONDS) };
    let drivers = Api::open()
        .and_then(|api| api.drivers())
        .unwrap_or_default();
    let devices: Vec<_> = drivers
        .iter()
        .flat_map(zet::Driver::devices)
        .flatten()
        .collect();
    // Intel's driver 22.43 crashes at this question if it has no GPU.
    let may_debug = std::env::var_os(ZE_DEBUGGING).is_some();
    let census = Census {
        devices: devices.len(),
        with_metrics: devices
            .iter()
            .filter(|device| device.enabled_metric_groups().is_ok())
            .count(),
        attachable: devices
            .iter()
            .filter(|device| may_debug && device.can_attach() == Ok(true))
            .count(),
    };
    println!("\n{}", serde_json::json!(census));
}

/// Asks a child that has `variables` set to 1. A child that fails counts as having no device.
fn census(variables: &[&str]) -> Census {
    let ask = || {
        let mut command = Command::new(std::env::current_exe().ok()?);
        command
            .args(["devices", "--try-level-zero"])
            .env_remove(ZE_DEBUGGING);
        command.envs(variables.iter().map(|name| (name, "1")));
        let output = command.stdin(Stdio::null()).output().ok()?;
        // A driver may print too.
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .find_map(|line| serde_json::from_str(line).ok())
    };
    ask().unwrap_or_default()
}

/// Whether to set the variable for metrics: some device has none without it, and setting it hides
/// no device. `plain` is the census with no variable set.
fn suits_metrics(plain: &Census) -> bool {
    plain.with_metrics < plain.devices && census(&[ZE_METRICS]).devices == plain.devices
}

/// Whether the variable for metrics must be set for this process to list them.
pub fn metrics_need_the_switch() -> bool {
    suits_metrics(&census(&[]))
}

/// Returns `options` with each variable turned on that `request` needs, unless it would hide a
/// device from the program.
pub fn choose(request: &Request, options: Options) -> Options {
    if request.is_empty() {
        return options;
    }
    let plain = census(&[]);
    let ze_metrics =
        !(request.sampled.is_empty() && request.per_kernel.is_empty()) && suits_metrics(&plain);
    let can_debug = || {
        let switched = census(if ze_metrics {
            &[ZE_DEBUGGING, ZE_METRICS]
        } else {
            &[ZE_DEBUGGING]
        });
        switched.devices == plain.devices && switched.attachable > 0
    };
    // The program may bring a loader of its own, and then only its user can know.
    let ze_debugging = request.faults
        && if plain.devices > 0 {
            can_debug()
        } else {
            std::env::var_os(ZE_DEBUGGING).is_some()
        };
    Options {
        ze_metrics,
        ze_debugging,
        ..options
    }
}
