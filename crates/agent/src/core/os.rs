//! Small questions to the kernel.

pub fn pid() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}
