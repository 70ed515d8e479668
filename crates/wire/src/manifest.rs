//! `run.json`, which marks a folder as a run and says how it was recorded.

use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "run.json";
pub const FORMAT_NAME: &str = "lanescope run";

/// Only `format` and `version` are sure to be there in every version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub format: String,
    pub version: u32,
    /// Sixteen hex digits. Lane files and pools carry it too.
    pub id: String,
    pub recorded_by: String,
    pub options: String,
    /// Where pools go when `/dev/shm` has no room.
    pub spare_pool_folder: String,
}

impl Manifest {
    pub fn has_wall_clock(&self) -> bool {
        self.options.split(',').any(|word| word == crate::settings::WALL_CLOCK)
    }

    pub fn run_id(&self) -> Option<u64> {
        u64::from_str_radix(&self.id, 16).ok()
    }
}
