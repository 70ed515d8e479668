//! Tells what a function of CUDA or HIP does from its name, since the two name their functions
//! alike.

use lanescope_format::record::Yield;

/// Returns how many device ops a call gives, or `None` if it does no work that is worth a span.
/// Going by words in the name also sorts functions that are newer than the agent.
pub fn work_of(name: &str) -> Option<Yield> {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&["GraphLaunch", "MultiDevice"]) {
        Some(Yield::AtLeastOne)
    } else if has(&[
        "GraphInstantiate",
        "GraphUpload",
        "GraphExecUpdate",
        "LaunchHostFunc",
    ]) {
        Some(Yield::Nothing)
    } else if has(&["Graph", "Allocat", "Get", "Occupancy"]) && !has(&["Capture", "Recapture"])
        || has(&["CaptureInfo"])
    {
        None
    } else if has(&["Launch"]) {
        Some(Yield::One)
    } else if has(&["Memcpy", "Memset", "Prefetch"]) {
        Some(Yield::Any)
    } else {
        let waits = has(&["Synchronize", "Wait"]);
        let allocates = has(&["Malloc", "Alloc", "Free", "HostRegister", "HostUnregister"])
            || has(&["MemCreate", "MemRelease", "MemMap", "MemUnmap"]);
        let compiles = has(&[
            "ModuleLoad",
            "LibraryLoad",
            "LinkAdd",
            "LinkComplete",
            "BeginCapture",
            "EndCapture",
        ]) || has(&["BeginRecapture"]);
        (waits || allocates || compiles).then_some(Yield::Nothing)
    }
}
