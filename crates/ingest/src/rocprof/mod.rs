//! Reads the files of AMD's rocprofv3, whose database, results JSON and CSV files hold the same
//! records.

pub mod csv;
pub mod json;
pub mod outputs;
pub mod rocpd;

use lanescope_model::KernelShape;

/// Converts a kernel's sizes. AMD's grid counts work-items, and ours counts blocks.
pub fn shape(items: [u32; 3], block: [u32; 3], registers: u32, shared_bytes: u32) -> KernelShape {
    let grid = [0, 1, 2].map(|axis| items[axis].div_ceil(block[axis].max(1)));
    KernelShape {
        grid,
        block,
        registers,
        shared_bytes,
    }
}

/// Tells a copy's direction from a name such as `MEMORY_COPY_HOST_TO_DEVICE`.
pub fn direction(operation: &str) -> &'static str {
    match operation.to_uppercase().trim_start_matches("MEMORY_COPY_") {
        "HOST_TO_DEVICE" => "HtoD",
        "DEVICE_TO_HOST" => "DtoH",
        "DEVICE_TO_DEVICE" => "DtoD",
        "HOST_TO_HOST" => "HtoH",
        _ => "unknown",
    }
}

/// Whether a marker's function makes a range that belongs to the process, not to a thread.
fn is_process_range(function: &str) -> bool {
    matches!(
        function,
        "roctxProcessRangeA" | "roctxRangeStartA" | "roctxRangeStop"
    )
}

/// Picks the device that a copy counts for: the destination of a copy from the host, and else the
/// source.
pub fn copying_agent<T>(direction: &str, source: T, destination: T) -> T {
    if direction == "HtoD" {
        destination
    } else {
        source
    }
}
