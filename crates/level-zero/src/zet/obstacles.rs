//! Why a device gives no metrics, in words for its user. Intel's driver says little more than that
//! it failed.

use super::Error;
use crate::*;

/// The settings of the kernel drivers i915 and xe. Unless its setting is 0, a driver lets only root
/// read counters.
const SETTINGS: [&str; 2] = [
    "dev.i915.perf_stream_paranoid",
    "dev.xe.observation_paranoid",
];

/// What stands in the way of metrics.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// What is wrong, as a clause in lower case.
    pub cause: String,
    /// What to do.
    pub fix: String,
}

fn forbidding_setting() -> Option<&'static str> {
    let forbids = |name: &&str| {
        std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            .is_ok_and(|value| value.trim() != "0")
    };
    // SAFETY: the call has no conditions.
    SETTINGS
        .into_iter()
        .find(forbids)
        .filter(|_| unsafe { libc::geteuid() } != 0)
}

impl Obstacle {
    /// Explains why a device lists no groups.
    pub fn no_metrics() -> Self {
        let fix = "install Intel's metrics-discovery and metrics-library packages; not every device has counters";
        forbidding_setting().map_or_else(
            || Self {
                cause: "the device has no metrics".into(),
                fix: fix.into(),
            },
            Self::forbidden,
        )
    }

    fn forbidden(setting: &str) -> Self {
        let cause = format!("reading counters needs permission, which {setting} withholds");
        Self {
            cause,
            fix: format!("sudo sysctl {setting}=0"),
        }
    }

    /// Explains an error from enabling, listing, activating or starting to collect.
    pub fn behind(error: &Error) -> Self {
        let new = |cause: &str, fix: &str| Self {
            cause: format!("{cause} ({error})"),
            fix: fix.into(),
        };
        match (error.status(), forbidding_setting()) {
            (Some(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE | ZE_RESULT_ERROR_NOT_AVAILABLE), _) => new(
                "the counter unit is busy",
                "stop the other profiler, or ask for metrics in one process of the job, and either in time or per kernel",
            ),
            (_, Some(setting)) => Self::forbidden(setting),
            (Some(ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS), _) => new(
                "reading counters needs permission",
                &format!(
                    "sudo sysctl {}=0, or with the xe driver {}=0",
                    SETTINGS[0], SETTINGS[1]
                ),
            ),
            (Some(ZE_RESULT_ERROR_UNINITIALIZED), _) => new(
                "the driver's metrics are switched off",
                "run the program with ZET_ENABLE_METRICS=1",
            ),
            (
                Some(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE | ZE_RESULT_ERROR_UNSUPPORTED_FEATURE),
                _,
            ) => Self::no_metrics(),
            _ => new(
                "the driver refused",
                "check that no other profiler is running, and update the driver",
            ),
        }
    }
}
