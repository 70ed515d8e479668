//! What a GPU kernel does, as far as its name tells.

use crate::{Fragments, first_match, starts_with_any};

/// Stands for the group of ranks of a collective when the trace does not name it.
pub const UNKNOWN_GROUP: &str = "(unknown group)";

const COMMUNICATION_PREFIXES: &[&str] = &["nccl", "rccl", "msccl", "oneccl"];

/// The fragments are matched against the name in lower case.
#[rustfmt::skip]
const FAMILIES: Fragments<&str> = &[
    ("attention", &["attention", "attn", "fmha", "flash", "sdpa"]),
    ("elementwise", &["elementwise", "_poi_", "multi_tensor_apply"]),
    ("convolution", &["conv_", "conv1d", "conv2d", "conv3d", "convol", "fprop", "dgrad", "wgrad", "winograd", "igemm"]),
    ("matrix multiplication", &["gemm", "gemv", "cijk_", "nvjet", "matmul", "cutlass"]),
    ("normalization", &["norm", "bn_fw", "bn_bw"]),
    ("reduction", &["reduce", "softmax", "_red_"]),
];

/// What a trace says of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Kernel<'a> {
    /// The demangled name.
    pub name: &'a str,
    /// The group of ranks that it serves, if the trace marks it as part of a collective.
    pub group: Option<&'a str>,
    /// The operation of that collective, such as `allreduce`.
    pub operation: Option<&'a str>,
}

impl Kernel<'_> {
    /// Whether the kernel moves data between ranks.
    pub fn is_communication(self) -> bool {
        self.operation.is_some()
            || starts_with_any(
                self.name.trim_start_matches("void "),
                COMMUNICATION_PREFIXES,
            )
    }

    /// Names the series of collectives that the kernel belongs to: its group and its operation. All
    /// ranks run a series in the same order, so its nth kernel is the same collective on each.
    /// Returns `None` unless the kernel is a collective; a message between two ranks is none.
    pub fn collective_series(self) -> Option<String> {
        let operation = self.operation.or(self.name.split('(').next())?;
        let is_collective = self.is_communication() && !matches!(operation, "send" | "recv");
        is_collective.then(|| format!("{} {operation}", self.group.unwrap_or(UNKNOWN_GROUP)))
    }

    /// What the kernel does, in words that hold for every vendor's libraries.
    pub fn family(self) -> &'static str {
        if self.is_communication() {
            return "communication";
        }
        first_match(FAMILIES, &self.name.to_lowercase()).unwrap_or("other")
    }
}
