//! `lanescope doctor`. It makes small real recordings, so what it says is what `record` will do.

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;
use lanescope_analysis::summary::{Summary, summarize};
use lanescope_format::settings::Options;
use lanescope_format::settings::sampling::DEFAULT_HZ;
use lanescope_launch::Recording;
use lanescope_model::text::printable;
use lanescope_sys::executable;

use crate::{AGENT, input};

const PYTHON_PROBE: &str = "def probe(): pass\nprobe()";
const SAMPLING_PROBE: &str = "i=0; while [ $i -lt 30000 ]; do i=$((i + 1)); done; sleep 0.05";
// Each of these device probes exits with `NO_RUNTIME` or `NO_DEVICE` if it cannot run.
const CUDA_PROBE: &str = include_str!("probe_cuda.py");
const HIP_PROBE: &str = include_str!("probe_hip.py");
const LEVEL_ZERO_PROBE: &str = include_str!("probe_level_zero.py");
const OPENCL_PROBE: &str = include_str!("probe_opencl.py");

const NO_RUNTIME: u8 = 10;
const NO_DEVICE: u8 = 11;

type Check = fn() -> Result<Finding>;

enum Finding {
    Works(String),
    /// The feature is not installed on this machine, which is no fault.
    Absent(&'static str),
    /// The feature is there, and works only in part or not at all.
    Limited {
        cause: String,
        fix: String,
    },
    /// Nothing can be recorded.
    Broken(anyhow::Error),
}

impl Finding {
    fn limited(cause: &str, fix: &str) -> Self {
        Self::Limited {
            cause: cause.into(),
            fix: fix.into(),
        }
    }

    /// Explains a probe that did not record what it should have, by its first loss.
    fn from_losses(summary: &Summary) -> Self {
        match summary.losses.first() {
            Some(loss) => Self::limited(
                &loss.reason,
                loss.fix.as_deref().unwrap_or("see docs/recording.md"),
            ),
            None => Self::limited(
                "a test program ran, but was not recorded",
                "please report this",
            ),
        }
    }
}

/// Prints a line for each check. The status is 1 only if nothing at all can be recorded.
pub fn run() -> Result<u8> {
    let checks: [(&str, Check); 9] = [
        ("recording", recording),
        ("buffers", buffers),
        ("clock", clock),
        ("sampling", sampling),
        ("Python", python),
        ("CUDA", cuda),
        ("HIP", hip),
        ("Level Zero", level_zero),
        ("OpenCL", opencl),
    ];
    let mut out = std::io::stdout();
    for (name, check) in checks {
        let finding = check().unwrap_or_else(Finding::Broken);
        let (verdict, text) = match &finding {
            Finding::Works(text) => ("ok", text.clone()),
            Finding::Absent(text) => ("absent", text.to_string()),
            Finding::Limited { cause, fix } => ("limited", format!("{cause}\n  fix: {fix}")),
            Finding::Broken(error) => ("broken", format!("{error:#}")),
        };
        let lines: Vec<_> = text
            .lines()
            .map(|line| printable(line.trim_start()))
            .collect();
        writeln!(
            out,
            "{name:<10} {verdict:<8} {}",
            lines.join(&format!("\n{:20}", ""))
        )?;
        if matches!(finding, Finding::Broken(_)) {
            return Ok(1);
        }
    }
    Ok(0)
}

/// Gives the name under which Python is on `PATH`, if it is.
pub fn find_python() -> Option<&'static str> {
    ["python3", "python"]
        .into_iter()
        .find(|name| executable::find(name).is_some())
}

/// Records `command` in a temporary folder, and returns its exit status and its summary.
fn probe(command: &[&str], options: Options) -> Result<(u8, Summary)> {
    let folder = tempfile::tempdir()
        .map_err(|cause| anyhow::anyhow!("{cause}\n  fix: point TMPDIR at a writable folder"))?;
    let command: Vec<_> = command.iter().map(OsString::from).collect();
    let recording = Recording::new(AGENT, &command, folder.path(), options);
    let status = lanescope_launch::record(&recording, &mut drop)?;
    Ok((
        status,
        summarize(&input::open_own_recording(folder.path())?)?,
    ))
}

fn recording() -> Result<Finding> {
    let (_, summary) = probe(&["/bin/sh", "-c", ":"], Options::default())?;
    let works = !summary.processes.is_empty() && summary.losses.is_empty();
    Ok(if works {
        Finding::Works(format!(
            "the agent loads from {}",
            AGENT.unpack()?.display()
        ))
    } else {
        Finding::from_losses(&summary)
    })
}

fn buffers() -> Result<Finding> {
    Ok(match lanescope_launch::pool_warning() {
        Some(warning) => Finding::limited(&warning.message, &warning.fix),
        None => Finding::Works("in /dev/shm, so a killed program loses no host event".into()),
    })
}

fn clock() -> Result<Finding> {
    Ok(match lanescope_sys::host::clock_source().as_str() {
        "tsc" => Finding::Works("the processor's time-stamp counter".into()),
        other => Finding::limited(
            &format!(
                "the kernel's clock source is {other:?}, so each event costs a call of clock_gettime"
            ),
            "where the processor has a stable counter, boot with clocksource=tsc",
        ),
    })
}

fn sampling() -> Result<Finding> {
    let options = Options {
        sample_hz: DEFAULT_HZ,
        ..Options::default()
    };
    let (_, summary) = probe(&["/bin/sh", "-c", SAMPLING_PROBE], options)?;
    Ok(match lanescope_launch::sampling_warning(DEFAULT_HZ) {
        _ if summary.samples == 0 || !summary.losses.is_empty() => Finding::from_losses(&summary),
        Some(warning) => Finding::limited(&warning.message, &warning.fix),
        None => Finding::Works(format!("stacks are sampled {DEFAULT_HZ} times a second")),
    })
}

fn python() -> Result<Finding> {
    let Some(python) = find_python() else {
        return Ok(Finding::Absent("no python3 on PATH"));
    };
    let (_, summary) = probe(&[python, "-c", PYTHON_PROBE], Options::default())?;
    let works = summary
        .functions
        .iter()
        .any(|function| function.name == "probe");
    Ok(if works {
        Finding::Works(format!("calls in {python} are recorded"))
    } else {
        Finding::from_losses(&summary)
    })
}

fn cuda() -> Result<Finding> {
    device(
        CUDA_PROBE,
        "no NVIDIA driver (libcuda.so.1)",
        "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    )
}

fn hip() -> Result<Finding> {
    device(
        HIP_PROBE,
        "no runtime (libamdhip64.so)",
        "check rocminfo, HIP_VISIBLE_DEVICES and access to /dev/kfd",
    )
}

fn level_zero() -> Result<Finding> {
    let fix = "install the GPU's Level Zero driver, and check access to /dev/dri";
    device(LEVEL_ZERO_PROBE, "no loader (libze_loader.so.1)", fix)
}

fn opencl() -> Result<Finding> {
    device(
        OPENCL_PROBE,
        "no loader (libOpenCL.so.1)",
        "install a driver, and check /etc/OpenCL/vendors",
    )
}

/// Checks one GPU runtime. The probe runs in Python, so that the libraries of that environment are
/// found as they would be in a real job.
fn device(script: &str, absence: &'static str, fix_for_no_device: &str) -> Result<Finding> {
    let Some(python) = find_python() else {
        return Ok(Finding::Absent("not checked, since the check needs Python"));
    };
    let (status, summary) = probe(
        &[python, "-c", script],
        Options {
            python_calls: false,
            ..Options::default()
        },
    )?;
    Ok(match (status, summary.devices.first()) {
        (NO_RUNTIME, _) => Finding::Absent(absence),
        (NO_DEVICE, _) => Finding::limited("the runtime has no device to use", fix_for_no_device),
        (_, Some(device)) => Finding::Works(format!(
            "work on {} is recorded",
            device.name.as_deref().unwrap_or("device 0")
        )),
        _ => Finding::from_losses(&summary),
    })
}
