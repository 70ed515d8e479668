//! The variables that put a program under the agent. The launcher sets them for the first program,
//! and the agent restores them for any child that would start without them.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::settings::{self, Runtimes, Settings};

pub const PRELOAD: &str = "LD_PRELOAD";
pub const CUDA_INJECTION: &str = "CUDA_INJECTION64_PATH";
pub const NVTX_INJECTION: &str = "NVTX_INJECTION64_PATH";
pub const ZE_METRICS: &str = "ZET_ENABLE_METRICS";
pub const ZE_DEBUGGING: &str = "ZET_ENABLE_PROGRAM_DEBUGGING";

/// An environment variable, with the value that the recording needs in it.
pub struct Variable {
    pub name: &'static str,
    pub value: Vec<u8>,
    /// The value is a list with colons between, which the user's own entries share. Any other
    /// variable is left alone if the user has set it.
    is_list: bool,
}

/// Whether `path` can stand in [`PRELOAD`]. The loader splits that at spaces and colons, and
/// expands what begins with a dollar.
pub fn can_be_preloaded(path: &std::path::Path) -> bool {
    !path
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|byte| b" :$".contains(byte))
}

/// Lists the variables that a recorded program must start with.
pub fn variables(settings: &Settings) -> Vec<Variable> {
    if settings.options.alone {
        return Vec::new();
    }
    let agent = settings.agent.as_os_str().as_bytes();
    let variable = |name, value: &[u8], is_list| Variable {
        name,
        value: value.to_vec(),
        is_list,
    };
    let mut variables = vec![
        variable(settings::VARIABLE, &settings.encode().into_vec(), false),
        variable(PRELOAD, agent, true),
        variable(NVTX_INJECTION, agent, false),
        // GCC's AddressSanitizer aborts when any library is loaded ahead of it.
        variable("ASAN_OPTIONS", b"verify_asan_link_order=0", true),
    ];
    if settings.options.gpu == Runtimes::All {
        variables.extend([
            variable(CUDA_INJECTION, agent, false),
            variable("OPENCL_LAYERS", agent, true),
        ]);
    }
    let switches = [
        (ZE_METRICS, settings.options.ze_metrics),
        (ZE_DEBUGGING, settings.options.ze_debugging),
    ];
    variables.extend(
        switches
            .into_iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(name, _)| variable(name, b"1", false)),
    );
    variables
}

impl Variable {
    /// Gives the value to set in place of the `present` one, or `None` if that will do. The value
    /// comes in parts to be joined, since the caller may have no heap.
    pub fn mend<'a>(&'a self, present: Option<&'a [u8]>) -> Option<[&'a [u8]; 3]> {
        match present {
            None | Some([]) => Some([&[], &[], &self.value]),
            Some(list) if self.is_list && self.position_in(list).is_none() => {
                Some([list, b":", &self.value])
            }
            Some(_) => None,
        }
    }

    /// Gives the parts of `list` without our entry, or `None` if it has no such entry.
    pub fn remove_from<'a>(&self, list: &'a [u8]) -> Option<[&'a [u8]; 3]> {
        let start = self.position_in(list)?;
        let before = &list[..start];
        let after = &list[start + self.value.len()..];
        Some(match before.split_last() {
            Some((_, before)) => [before, after, &[]],
            None => [after.get(1..).unwrap_or_default(), &[], &[]],
        })
    }

    /// Gives the parts of what the `present` value was before [`Self::mend`], or `None` if it has
    /// nothing of ours.
    pub fn undo<'a>(&self, present: &'a [u8]) -> Option<[&'a [u8]; 3]> {
        if self.is_list {
            self.remove_from(present)
        } else {
            (present == self.value).then(Default::default)
        }
    }

    fn position_in(&self, list: &[u8]) -> Option<usize> {
        let mut start = 0;
        for entry in list.split(|byte| b": ".contains(byte)) {
            if entry == self.value {
                return Some(start);
            }
            start += entry.len() + 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_the_users_entries() {
        let preload = Variable {
            name: PRELOAD,
            value: b"/a.so".to_vec(),
            is_list: true,
        };
        let text = |parts: Option<[&[u8]; 3]>| {
            parts.map(|parts| String::from_utf8(parts.concat()).unwrap())
        };
        assert_eq!(text(preload.mend(None)).unwrap(), "/a.so");
        assert_eq!(
            text(preload.mend(Some(b"/b/a.so"))).unwrap(),
            "/b/a.so:/a.so"
        );
        assert_eq!(text(preload.mend(Some(b"x.so /a.so"))), None);
        assert_eq!(text(preload.remove_from(b"x:/a.so:y")).unwrap(), "x:y");
        assert_eq!(text(preload.remove_from(b"/a.so y")).unwrap(), "y");
        assert_eq!(text(preload.remove_from(b"/a.so")).unwrap(), "");
        assert_eq!(text(preload.remove_from(b"x")), None);
    }
}
