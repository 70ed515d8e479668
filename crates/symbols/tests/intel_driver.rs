//! Debug info from Intel's real Level Zero driver, which compiles kernels with no GPU.

use std::collections::BTreeSet;
use std::process::Command;

use lanescope_level_zero::zet::Api;
use lanescope_symbols::DeviceCode;

const NO_GPU: [(&str, &str); 3] = [
    ("NEOReadDebugKeys", "1"),
    ("SetCommandStreamReceiver", "1"),
    ("ProductFamilyOverride", "tgllp"),
];
const SOURCE: &str = "\
__kernel void scale(__global float *values, float factor) {
    values[get_global_id(0)] *= factor;
}
__kernel void total(__global const float *values, __global float *sum, int count) {
    for (int index = 0; index < count; index++)
        sum[get_global_id(0)] += values[index];
}
";

#[test]
fn both_forms_resolve_to_the_kernels_lines() {
    // The driver reads its variables as it starts, and leaves files in the working folder.
    if std::env::var_os(NO_GPU[0].0).is_none() {
        let folder = tempfile::tempdir().unwrap();
        let second_alone = format!("\n\n\n{}", SOURCE.split_once("}\n").unwrap().1);
        for (file, source) in [("two.cl", SOURCE), ("one.cl", &second_alone)] {
            std::fs::write(folder.path().join(file), source).unwrap();
            let options =
                format!("-file {file} -spv_only -output_no_suffix -device tgllp -q -options -g");
            assert!(
                Command::new("ocloc")
                    .args(options.split(' '))
                    .current_dir(&folder)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let child = Command::new(std::env::current_exe().unwrap())
            .envs(NO_GPU)
            .current_dir(&folder)
            .output()
            .unwrap();
        return assert!(
            child.status.success(),
            "{}",
            String::from_utf8_lossy(&child.stdout)
        );
    }
    let driver = Api::open().unwrap().drivers().unwrap().remove(0);
    let device = driver.devices().unwrap().remove(0);
    let kernels = [("scale", 1..=3, 2), ("total", 4..=7, 6)];
    // Debian 12's compiler leaves the DWARF out of a single ELF file that has several kernels.
    for (flags, magic, stem, kernels) in [
        ("-g", b"CTNI", "two", &kernels[..]),
        ("-g -ze-allow-zebin", b"\x7fELF", "one", &kernels[1..]),
    ] {
        let spirv = std::fs::read(format!("{stem}.spv")).unwrap();
        let bytes = driver
            .context()
            .unwrap()
            .module(&device, &spirv, flags)
            .unwrap()
            .debug_info()
            .unwrap();
        assert!(bytes.starts_with(magic));
        let code = DeviceCode::parse(&bytes).unwrap();
        for (name, lines, body) in kernels {
            let kernel = code.kernel(name).unwrap();
            let places = code.places(kernel, &(0..kernel.size).step_by(8).collect::<Vec<_>>());
            assert!(
                places.iter().flatten().count() > places.len() / 2,
                "{flags}: {places:?}"
            );
            assert!(
                places
                    .iter()
                    .flatten()
                    .all(|place| place.file.ends_with(&format!("{stem}.cl")))
            );
            let found: BTreeSet<_> = places
                .into_iter()
                .flatten()
                .filter_map(|place| place.line)
                .collect();
            assert!(
                found.contains(body) && found.iter().all(|line| lines.contains(line)),
                "{flags}: {found:?}"
            );
        }
        // Debug info that is cut short is an error or has less in it, and never a panic.
        (0..bytes.len())
            .step_by(61)
            .for_each(|len| _ = DeviceCode::parse(&bytes[..len]));
    }
}
