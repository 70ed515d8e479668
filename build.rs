//! Builds the agent and hands it to the binary to embed, so that lanescope installs as one file.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    embed_agent();
}

/// Hands the agent's bytes to the binary. `LANESCOPE_AGENT_PREBUILT` names a file to take instead of
/// building one, which saves minutes where the binary is only checked.
fn embed_agent() {
    println!("cargo::rerun-if-env-changed=LANESCOPE_AGENT_PREBUILT");
    let built = env::var_os("LANESCOPE_AGENT_PREBUILT").map_or_else(build_agent, PathBuf::from);
    let bytes = std::fs::read(built).expect("the agent was built");
    let library = PathBuf::from(variable("OUT_DIR")).join("agent.so");
    std::fs::write(&library, &bytes).expect("OUT_DIR is writable");
    println!(
        "cargo::rustc-env=LANESCOPE_AGENT_PATH={}",
        library.display()
    );
    println!(
        "cargo::rustc-env=LANESCOPE_AGENT_HASH={:08x}{:x}",
        crc32fast::hash(&bytes),
        bytes.len()
    );
}

/// Returns the path of the library.
fn build_agent() -> PathBuf {
    for input in [
        "crates/agent",
        "crates/knowledge",
        "crates/level-zero",
        "crates/nvidia",
        "crates/patch",
        "crates/symbols",
        "crates/sys",
        "crates/format",
        "Cargo.toml",
        "Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // The agent is the same for every profile, so the scripts let their builds share one.
    let folder =
        env::var_os("LANESCOPE_AGENT_BUILD").map_or_else(|| out.join("agent"), PathBuf::from);

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--package",
        "lanescope-agent",
        "--profile",
        "agent",
        "--target",
        &target,
    ]);
    cargo
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder);
    // Flags that are meant for the binary, such as a sanitizer's or clippy's, must not reach other programs.
    for inherited in [
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "RUSTC_WORKSPACE_WRAPPER",
        "CLIPPY_ARGS",
    ] {
        cargo.env_remove(inherited);
    }
    // For zstd, which unpacks debug sections; see the agent's `allocator`.
    let renames = ["malloc", "calloc", "free"].map(|name| format!("-D{name}=__libc_{name}"));
    cargo.env(
        "CFLAGS",
        format!(
            "{} {}",
            env::var("CFLAGS").unwrap_or_default(),
            renames.join(" ")
        ),
    );
    assert!(
        cargo.status().expect("cargo runs").success(),
        "the agent failed to build"
    );

    folder.join(target).join("agent/liblanescope_agent.so")
}
