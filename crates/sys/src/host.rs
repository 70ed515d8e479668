//! The name and the clock of the machine that this process runs on.

use crate::processes::read_proc;

/// The host's name, made safe for use in a file name.
pub fn name() -> String {
    let is_safe = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    let system = rustix::system::uname();
    system
        .nodename()
        .to_string_lossy()
        .replace(|character| !is_safe(character), "_")
}

/// Identifies this process's monotonic clock: processes with equal ids share one. It is the
/// kernel's boot id, followed by the offset of the time namespace if there is one.
pub fn boot_id() -> String {
    let id =
        read_proc("/proc/sys/kernel/random/boot_id").map_or_else(name, |id| id.trim().to_owned());
    let offsets = read_proc("/proc/self/timens_offsets").unwrap_or_default();
    match offsets.split_whitespace().collect::<Vec<_>>()[..] {
        [_, seconds, nanos, ..] if (seconds, nanos) != ("0", "0") => {
            format!("{id} {seconds} {nanos}")
        }
        _ => id,
    }
}

/// The kernel's clock source, such as `tsc`. It is empty if the kernel does not say.
pub fn clock_source() -> String {
    const PATH: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    std::fs::read_to_string(PATH)
        .unwrap_or_default()
        .trim()
        .into()
}
