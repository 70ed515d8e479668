//! How much address space the program can spare, under `ulimit -v` or `ulimit -d`.

use rustix::process::{Resource, getrlimit};

use crate::processes::read_proc;

/// A limit below this is tight. Under a larger one, all that the agent may map is at most about a
/// hundredth of the limit.
const TIGHT_BYTES: u64 = 16 << 30;
/// The address space counts as used up when less than this is left.
const LAST_BYTES: u64 = 8 << 20;

/// Pairs each limit with the field of `/proc/self/statm` that it applies to.
const LIMITS: [(Resource, usize); 2] = [(Resource::As, 0), (Resource::Data, 5)];

fn tight_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource)
        .current
        .filter(|bytes| *bytes < TIGHT_BYTES)
}

/// Whether the agent should do without mappings that only make it faster.
pub fn is_tight() -> bool {
    LIMITS
        .into_iter()
        .any(|(resource, _)| tight_limit(resource).is_some())
}

/// Whether the agent must map nothing more for a further thread.
pub fn is_nearly_used_up() -> bool {
    let used_bytes = |field: usize| {
        let pages: u64 = read_proc("/proc/self/statm")?
            .split(' ')
            .nth(field)?
            .parse()
            .ok()?;
        Some(pages * rustix::param::page_size() as u64)
    };
    LIMITS.into_iter().any(|(resource, field)| {
        tight_limit(resource)
            .is_some_and(|limit| used_bytes(field).is_some_and(|used| used + LAST_BYTES > limit))
    })
}
