//! A process's place in its job, as job launchers give it in environment variables.

/// The variables in which one kind of job launcher gives a process its rank and the number of
/// ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Convention {
    rank: &'static str,
    /// The variable with the number of ranks, if the launcher has one.
    size: Option<&'static str>,
}

pub const TORCH: Convention = Convention {
    rank: "RANK",
    size: Some("WORLD_SIZE"),
};
pub const OPEN_MPI: Convention = Convention {
    rank: "OMPI_COMM_WORLD_RANK",
    size: Some("OMPI_COMM_WORLD_SIZE"),
};
pub const PMIX: Convention = Convention {
    rank: "PMIX_RANK",
    size: None,
};
pub const PMI: Convention = Convention {
    rank: "PMI_RANK",
    size: Some("PMI_SIZE"),
};
pub const PALS: Convention = Convention {
    rank: "PALS_RANKID",
    size: None,
};
pub const FLUX: Convention = Convention {
    rank: "FLUX_TASK_RANK",
    size: Some("FLUX_JOB_SIZE"),
};
const MVAPICH: Convention = Convention {
    rank: "MV2_COMM_WORLD_RANK",
    size: Some("MV2_COMM_WORLD_SIZE"),
};
const ALPS: Convention = Convention {
    rank: "ALPS_APP_PE",
    size: None,
};
pub const SLURM: Convention = Convention {
    rank: "SLURM_PROCID",
    size: Some("SLURM_STEP_NUM_TASKS"),
};

/// A process can inherit several launchers' variables, as when `srun` starts `torchrun`. So each
/// convention comes before those of the launchers that may have started it.
const CONVENTIONS: [Convention; 9] = [TORCH, OPEN_MPI, PMIX, PMI, PALS, FLUX, MVAPICH, ALPS, SLURM];

/// The variables that may give a process's rank. The first that holds a number decides.
pub const RANK_VARIABLES: [&str; CONVENTIONS.len()] = {
    let mut names = [""; CONVENTIONS.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = CONVENTIONS[index].rank;
        index += 1;
    }
    names
};

impl Convention {
    /// The calling process's rank, if it was started in this way.
    pub fn rank(self) -> Option<u32> {
        number_in(self.rank)
    }

    pub fn size(self) -> Option<u32> {
        number_in(self.size?)
    }
}

fn number_in(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The calling process's rank, and how many its job has.
pub fn of_this_process() -> (Option<u32>, Option<u32>) {
    let Some(first) = CONVENTIONS
        .into_iter()
        .find(|convention| convention.rank().is_some())
    else {
        return (None, None);
    };
    // PMIx gives no size, but the launcher that offers it may do so in variables of its own.
    let size_beside_pmix = || {
        let agrees = |other: &Convention| first == PMIX && other.rank() == first.rank();
        [PMI, FLUX, SLURM]
            .into_iter()
            .filter(agrees)
            .find_map(Convention::size)
    };
    (first.rank(), first.size().or_else(size_beside_pmix))
}
