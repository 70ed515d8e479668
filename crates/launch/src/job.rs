//! Tells whether this process is one of several ranks, and of which job.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStringExt;

use lanescope_sys::processes::Stat;
use lanescope_sys::ranks::{self, Convention};

pub struct Job {
    /// Identifies the job, alike on all its ranks.
    pub key: u64,
    /// Tells this launcher from the job's others.
    pub member: String,
    /// The number of ranks, or 0 if that is not known.
    pub size: u32,
    /// No other job can have the same key.
    pub is_unique: bool,
}

/// A way of starting ranks, such as `mpirun` or `srun`.
struct Starter {
    place: Convention,
    /// The variables whose values together name the job. At least one must be set.
    job_names: &'static [&'static str],
}

/// Each starter comes before those that may have started it: the step of an `srun` under `mpirun`
/// differs from host to host. Plain PMIx comes last, because `srun` offers it too and also knows
/// the job's size.
const STARTERS: [Starter; 7] = [
    Starter {
        place: ranks::TORCH,
        job_names: &[
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_RUN_ID",
            "SLURM_JOB_ID",
            "PMIX_NAMESPACE",
        ],
    },
    Starter {
        place: ranks::OPEN_MPI,
        job_names: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
    },
    Starter {
        place: ranks::PMI,
        job_names: &["I_MPI_HYDRA_UUID", "PALS_APID"],
    },
    Starter {
        place: ranks::PALS,
        job_names: &["PALS_APID"],
    },
    Starter {
        place: ranks::FLUX,
        job_names: &["FLUX_JOB_ID"],
    },
    Starter {
        place: ranks::SLURM,
        job_names: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
    Starter {
        place: ranks::PMIX,
        job_names: &["PMIX_NAMESPACE"],
    },
];

impl Starter {
    fn job(&self) -> Option<Job> {
        // A batch script has a rank from Slurm too, but no step and so no size.
        if self.place == ranks::SLURM && self.place.size().is_none() {
            return None;
        }
        let rank = self.place.rank()?;
        let mut names: Vec<_> = self.job_names.iter().filter_map(std::env::var_os).collect();
        if names.is_empty() {
            names.push(hydra_address()?);
        }
        // torchrun has a default address, so the next job may well have the same names.
        let is_unique = self.place != ranks::TORCH;
        let size = if is_unique {
            self.place.size().unwrap_or(0)
        } else {
            self.place.size()?
        };
        Some(Job::of_rank(rank, size, &names, is_unique))
    }
}

impl Job {
    /// A job that the user has named, for launchers that no variable ties together.
    pub fn named(name: &str) -> Self {
        let member = format!("{}-{}", lanescope_sys::host::name(), std::process::id());
        Self {
            key: lanescope_format::shared_hash(name),
            member,
            size: 0,
            is_unique: false,
        }
    }

    /// Returns `None` if the process is no rank, or is its job's only one.
    pub fn of_this_process() -> Option<Self> {
        let of_unknown_starter = || {
            // Nothing names the job, so it is taken to be whichever ranks of this size aim at the
            // folder.
            let (rank, size) = ranks::of_this_process();
            Some(Self::of_rank(rank?, size?, &[], false))
        };
        STARTERS
            .iter()
            .find_map(Starter::job)
            .or_else(of_unknown_starter)
            .filter(|job| job.size != 1)
    }

    fn of_rank(rank: u32, size: u32, names: &[OsString], is_unique: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        (names, size).hash(&mut hasher);
        Self {
            key: hasher.finish(),
            member: format!("rank-{rank}"),
            size,
            is_unique,
        }
    }
}

/// The address of MPICH's launcher. That names its job in no variable, but each of its proxies has
/// the address on its command line.
fn hydra_address() -> Option<OsString> {
    let parent_of = |pid: &u32| Stat::of(pid).map(|stat| stat.parent_pid);
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of).find_map(|pid| {
        let command = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = command.split(|byte| *byte == 0);
        words
            .next()
            .filter(|program| program.ends_with(b"hydra_pmi_proxy"))?;
        words
            .skip_while(|word| !matches!(*word, b"--control-port" | b"--upstream-port"))
            .nth(1)
            .map(|address| OsString::from_vec(address.into()))
    })
}
