//! Builds the stand-ins' C libraries, which the crate embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

struct Library {
    soname: &'static str,
    source: &'static str,
    linker_flags: &'static [&'static str],
}

const LIBRARIES: [Library; 3] = [
    Library {
        soname: "librocprofiler-sdk-roctx.so.1",
        source: "src/rocprofv3/c/roctx.c",
        linker_flags: &[],
    },
    Library {
        soname: "libroctx64.so.4",
        source: "src/rocprofv3/c/roctx.c",
        linker_flags: &["-Wl,--version-script=src/rocprofv3/c/versions.map"],
    },
    Library {
        soname: "librocprof-sys-user.so.1",
        source: "src/rocprof_sys/c/user.c",
        linker_flags: &["-ldl"],
    },
];

fn main() {
    for input in ["src/rocprofv3/c", "src/rocprof_sys/c", "../../include"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for library in LIBRARIES {
        let status = Command::new(cc::Build::new().get_compiler().path())
            .args([
                "-O2",
                "-s",
                "-shared",
                "-fPIC",
                "-I../../include",
                library.source,
            ])
            .args(library.linker_flags)
            .arg(format!("-Wl,-soname,{}", library.soname))
            .arg("-o")
            .arg(out.join(library.soname))
            .status()
            .expect("the C compiler runs");
        assert!(status.success(), "{} failed to build", library.soname);
    }
}
