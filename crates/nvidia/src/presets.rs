//! The named sets of counters. Chips differ in their names for a quantity, so each lists those it
//! may have.

use lanescope_format::record::metrics::Role;

use crate::catalogue::Method;

pub(crate) const SHARE_OF_PEAK: &str = ".avg.pct_of_peak_sustained_elapsed";

pub struct Preset {
    pub name: &'static str,
    pub description: &'static str,
    /// What the preset measures. The first ones get the counters, if there are too few for all.
    pub(crate) quantities: &'static [Quantity],
    /// Further quantities, which are taken only if they cost no further pass. Their absence is no
    /// problem to report.
    pub(crate) extras: &'static [Quantity],
}

pub(crate) struct Quantity {
    bases: &'static [&'static str],
    pub role: Role,
}

const fn quantity(role: Role, bases: &'static [&'static str]) -> Quantity {
    Quantity { bases, role }
}

const ACTIVE: Quantity = quantity(Role::Activity, &["sm__cycles_active"]);
const ISSUED: Quantity = quantity(Role::Compute, &["sm__inst_executed"]);
const TENSOR: Quantity = quantity(Role::Compute, &["sm__pipe_tensor_cycles_active"]);
const DOUBLE: Quantity = quantity(
    Role::Compute,
    &[
        "sm__pipe_fp64_cycles_active",
        "TPC.TriageCompute.sm__pipe_fp64_cycles_active",
    ],
);
const SPECIAL: Quantity = quantity(Role::Compute, &["sm__inst_executed_pipe_xu"]);
const WARPS: Quantity = quantity(Role::Occupancy, &["sm__warps_active"]);
const DRAM: Quantity = quantity(Role::Bandwidth, &["dram__throughput"]);
const L2: Quantity = quantity(Role::Bandwidth, &["lts__t_sectors"]);
const L1: Quantity = quantity(Role::Bandwidth, &["l1tex__data_pipe_lsu_wavefronts"]);
const READ: Quantity = quantity(
    Role::MemoryBytes,
    &["dram__bytes_read", "dram__bytes_op_read"],
);
const WRITTEN: Quantity = quantity(
    Role::MemoryBytes,
    &["dram__bytes_write", "dram__bytes_op_write"],
);

pub const PRESETS: [Preset; 5] = [
    Preset {
        name: "basic",
        description: "What tells whether memory, compute or occupancy limits a kernel",
        quantities: &[READ, WRITTEN, DRAM, ACTIVE, TENSOR, ISSUED, WARPS],
        extras: &[L2, DOUBLE, L1, SPECIAL],
    },
    Preset {
        name: "sm",
        description: "SM activity and issue",
        quantities: &[ACTIVE, ISSUED],
        extras: &[],
    },
    Preset {
        name: "occupancy",
        description: "Resident warps",
        quantities: &[WARPS],
        extras: &[],
    },
    Preset {
        name: "tensor",
        description: "Use of the tensor pipe",
        quantities: &[TENSOR],
        extras: &[],
    },
    Preset {
        name: "dram",
        description: "DRAM throughput and bytes",
        quantities: &[READ, WRITTEN, DRAM],
        extras: &[],
    },
];

impl Quantity {
    /// Returns the full names that the quantity may have, the best first. NVIDIA makes the
    /// `_realtime` counters for sampling, and more of them fit a pass.
    pub(crate) fn names(&self, method: Method) -> Vec<String> {
        let suffix = if self.role == Role::MemoryBytes {
            ".sum"
        } else {
            SHARE_OF_PEAK
        };
        let forms = if method == Method::Sampled {
            ["_realtime", ""]
        } else {
            ["", "_realtime"]
        };
        self.bases
            .iter()
            .flat_map(|base| forms.map(|form| format!("{base}{form}{suffix}")))
            .collect()
    }
}

pub(crate) fn role_of(name: &str) -> Role {
    let mut quantities = PRESETS
        .iter()
        .flat_map(|preset| preset.quantities.iter().chain(preset.extras));
    let found = quantities.find(|quantity| {
        quantity
            .names(Method::Sampled)
            .iter()
            .any(|known| known == name)
    });
    found.map_or(Role::Other, |quantity| quantity.role)
}
