//! Tells the user's native code from the system's and the vendors', by where it lies.

const SYSTEM_FOLDERS: [&str; 14] = [
    "/bin/",
    "/usr/bin/",
    "/lib/",
    "/lib64/",
    "/usr/include/",
    "/usr/lib/",
    "/usr/lib64/",
    "/usr/local/cuda",
    "/usr/local/include/",
    "/opt/cray/",
    "/opt/intel/",
    "/opt/nvidia/",
    "/opt/rocm",
    "/rustc/",
];
/// Packages, and the headers of languages and GPU runtimes, wherever they are installed.
const PACKAGE_FOLDERS: [&str; 13] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib-dynload/",
    "/.cargo/registry/",
    "/include/c++/",
    "/include/CL/",
    "/include/crt/",
    "/include/cub/",
    "/include/cuda",
    "/include/hip/",
    "/include/level_zero/",
    "/include/sycl/",
    "/include/thrust/",
];
const RUNTIMES: [&str; 23] = [
    "ld-linux",
    "libOpenCL.",
    "libamdhip",
    "libc.so",
    "libcublas",
    "libcuda",
    "libcudnn",
    "libcupti",
    "libgcc_s.",
    "libgfortran.",
    "libgomp.",
    "libhsa-",
    "libmpi",
    "libnccl",
    "libomp",
    "libpython",
    "librocprofiler",
    "libstdc++.",
    "libsycl",
    "libur_",
    "libze_",
    "python3",
    "[vdso]",
];

/// Whether the source file or binary at `path` belongs to the system, a vendor or an installed package.
pub fn is_library(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
        || PACKAGE_FOLDERS.iter().any(|folder| path.contains(folder))
        || RUNTIMES.iter().any(|runtime| name.starts_with(runtime))
}

#[cfg(test)]
mod tests {
    use super::is_library;

    #[test]
    fn only_what_others_installed_is_a_library() {
        for path in [
            "/lib/x86_64-linux-gnu/libm.so.6",
            "/env/lib/libze_loader.so.1",
            "/env/include/sycl/queue.hpp",
        ] {
            assert!(is_library(path), "{path}");
        }
        for path in [
            "/home/ada/lib/libsolver.so",
            "/home/ada/include/grid.h",
            "/usr/local/bin/app",
            "main.c",
        ] {
            assert!(!is_library(path), "{path}");
        }
    }
}
