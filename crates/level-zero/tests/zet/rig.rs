//! A device of the simulator, behind a real loader.

use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use lanescope_level_zero::zet::*;
use lanescope_level_zero::{ZE_RESULT_SUCCESS, ze_event_handle_t, ze_group_count_t, ze_result_t};

const CHILD: &str = "ZET_TEST_IS_CHILD";
/// Each work item of the simulator's kernels reads this many bytes.
pub const READ_BYTES: u64 = 8;

#[derive(Clone, Copy)]
pub enum Loader {
    /// The system's 1.8, which has version 1.4.
    Old,
    New,
}

pub struct Rig {
    pub api: Api,
    pub driver: Driver,
    pub device: Device,
    pub context: Context,
}

/// A loader and a driver start once in a process, so the calling test runs again in a child for
/// each loader.
pub fn on(loaders: &[Loader], variables: &[(&str, &str)], test: impl FnOnce(Rig)) {
    if std::env::var_os(CHILD).is_some() {
        let api = Api::open().unwrap();
        let driver = api.drivers().unwrap().remove(0);
        let device = driver.devices().unwrap().remove(0);
        let context = driver.context().unwrap();
        return test(Rig {
            api,
            driver,
            device,
            context,
        });
    }
    let program = std::env::current_exe().unwrap();
    let thread = std::thread::current();
    let newer = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools/level-zero/lib");
    assert!(
        newer.exists(),
        "the newer loader is missing: run scripts/setup"
    );
    for loader in loaders {
        let output = Command::new(&program)
            .args(["--exact", thread.name().unwrap()])
            .env(CHILD, "1")
            .env(
                "LD_LIBRARY_PATH",
                if matches!(loader, Loader::New) {
                    &newer
                } else {
                    Path::new("")
                },
            )
            .env(
                "ZE_ENABLE_ALT_DRIVERS",
                program.with_file_name("libze_sim.so"),
            )
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && text.contains("1 passed"),
            "{text}"
        );
    }
}

impl Rig {
    pub fn group(&self, name: &str, sampling: Sampling) -> MetricGroup {
        self.device.metric_group(name, sampling).unwrap().unwrap()
    }

    pub fn list(&self) -> CommandList {
        self.context.synchronous_list(&self.device).unwrap()
    }

    /// Runs a kernel of `groups` groups of one item.
    pub fn try_launch(&self, list: &CommandList, name: &str, groups: u32) -> ze_result_t {
        let kernel = self
            .context
            .module(&self.device, b"code", "")
            .unwrap()
            .kernel(name)
            .unwrap();
        let groups = ze_group_count_t {
            groupCountX: groups,
            groupCountY: 1,
            groupCountZ: 1,
        };
        let launch = self
            .api
            .functions()
            .zeCommandListAppendLaunchKernel
            .unwrap();
        // SAFETY: the handles are live, and the list is synchronous.
        unsafe {
            launch(
                list.raw(),
                kernel.raw(),
                &groups,
                ze_event_handle_t::NULL,
                0,
                null_mut(),
            )
        }
    }

    pub fn launch(&self, list: &CommandList, groups: u32) {
        assert_eq!(self.try_launch(list, "work", groups), ZE_RESULT_SUCCESS);
    }
}

/// One metric's value in each report.
pub fn column(group: &MetricGroup, values: &[Value], name: &str) -> Vec<f64> {
    let names: Vec<_> = group
        .metrics()
        .unwrap()
        .iter()
        .map(|metric| metric.properties().unwrap().name)
        .collect();
    let index = names.iter().position(|other| other == name).unwrap();
    values
        .chunks(names.len())
        .map(|report| report[index].as_f64())
        .collect()
}

pub fn total(group: &MetricGroup, values: &[Value], name: &str) -> u64 {
    column(group, values, name).iter().sum::<f64>() as u64
}
