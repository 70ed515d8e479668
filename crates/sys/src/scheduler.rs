//! How many cores a process may use, and how long its threads have waited for one.

use std::path::Path;

use crate::processes::read_proc;

const CGROUPS: &str = "/sys/fs/cgroup";

/// A thread's totals since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub running_ns: u64,
    /// How long the thread was in a run queue. That includes the time that its cgroup was
    /// throttled.
    pub ready_ns: u64,
}

impl Times {
    /// Reads the totals of one of this process's threads. Returns `None` if the thread has ended,
    /// or the kernel keeps no such totals.
    pub fn of_thread(tid: u32) -> Option<Self> {
        Self::parse(&read_proc(&format!("/proc/self/task/{tid}/schedstat"))?)
    }

    /// Parses the text of a `schedstat` file.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(' ').map(str::parse);
        Some(Self {
            running_ns: fields.next()?.ok()?,
            ready_ns: fields.next()?.ok()?,
        })
    }
}

/// Returns the name of one of this process's threads.
pub fn thread_name(tid: u32) -> Option<String> {
    let mut name = read_proc(&format!("/proc/self/task/{tid}/comm"))?;
    name.pop();
    Some(name)
}

/// Counts the cores of the calling thread's affinity.
pub fn allowed_cores() -> Option<u32> {
    let cores = rustix::thread::sched_getaffinity(None).ok()?;
    Some(cores.count())
}

/// Returns the smallest quota of the process's cgroup and those above it, in cores.
pub fn quota_cores() -> Option<f32> {
    smallest_quota(&read_proc("/proc/self/cgroup")?, read_proc)
}

/// `memberships` is the text of `/proc/self/cgroup`. A container may see its own cgroup as the
/// root, under a path that does not exist there, so the search always goes on up to the root.
fn smallest_quota(memberships: &str, read: impl Fn(&str) -> Option<String>) -> Option<f32> {
    let path_for = |controller| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let mut controllers = controllers.split(',');
            controllers.any(|name| name == controller).then_some(path)
        })
    };
    let version_1 = path_for("cpu");
    let quota_of = |folder: &Path| {
        let folder = folder.display();
        let text = match version_1 {
            None => read(&format!("{CGROUPS}{folder}/cpu.max"))?,
            Some(_) => {
                let field = |name| read(&format!("{CGROUPS}/cpu{folder}/cpu.cfs_{name}_us"));
                field("quota").filter(|quota| !quota.starts_with('-'))? + &field("period")?
            }
        };
        let mut numbers = text.split_ascii_whitespace().map(str::parse::<f32>);
        Some(numbers.next()?.ok()? / numbers.next()?.ok()?)
    };
    let own = Path::new(version_1.or_else(|| path_for(""))?);
    own.ancestors().filter_map(quota_of).reduce(f32::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(memberships: &str, files: &[(&str, &str)]) -> Option<f32> {
        smallest_quota(memberships, |path| {
            let path = Path::new(path).strip_prefix(CGROUPS).ok()?;
            let file = files.iter().find(|(name, _)| Path::new(name) == path);
            file.map(|(_, text)| format!("{text}\n"))
        })
    }

    #[test]
    fn the_smallest_quota_above_a_process_holds_in_both_versions_of_cgroups() {
        let unified = [
            ("job/step/cpu.max", "max 100000"),
            ("job/cpu.max", "150000 100000"),
            ("cpu.max", "400000 100000"),
        ];
        assert_eq!(quota("0::/job/step\n", &unified), Some(1.5));
        assert_eq!(quota("0::/hidden\n", &unified), Some(4.0));
        assert_eq!(quota("0::/job/step\n", &unified[..1]), None);
        let separate = [
            ("cpu/job/cpu.cfs_quota_us", "-1"),
            ("cpu/job/cpu.cfs_period_us", "100000"),
            ("cpu/cpu.cfs_quota_us", "50000"),
            ("cpu/cpu.cfs_period_us", "100000"),
        ];
        let memberships = "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/\n";
        assert_eq!(quota(memberships, &separate), Some(0.5));
    }
}
