//! Library functions in which a program loads data or compiles. The agent records the user's line behind each
//! call of one, and readers blame their time on what they do.

use self::Landmark::{Compilation, DataLoading};

/// Each with the name that its users know it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    DataLoading(&'static str),
    Compilation(&'static str),
}

/// A file below the root of the installed packages, and its functions.
#[rustfmt::skip]
const LANDMARKS: &[(Landmark, &str, &[&str])] = &[
    (DataLoading("enumerate(DataLoader)"), "torch/utils/data/dataloader.py", &["__iter__", "__next__"]),
    (DataLoading("tf.data"), "tensorflow/python/data/ops/iterator_ops.py", &["__next__"]),
    (DataLoading("IterableDataset"), "datasets/iterable_dataset.py", &["__iter__"]),
    (Compilation("torch.compile"), "torch/_dynamo/convert_frame.py", &["_compile"]),
    (Compilation("torch.compile"), "torch/_inductor/compile_fx.py", &["compile_fx_inner"]),
    (Compilation("torch.compile"), "torch/_inductor/runtime/triton_heuristics.py", &["autotune_to_one_config"]),
    (Compilation("cpp_extension"), "torch/utils/cpp_extension.py", &["_jit_compile"]),
    (Compilation("triton.jit"), "triton/compiler/compiler.py", &["compile"]),
    (Compilation("triton.autotune"), "triton/runtime/autotuner.py", &["_bench"]),
    (Compilation("jax.jit"), "jax/_src/compiler.py", &["compile_or_get_cached"]),
    (Compilation("numba.jit"), "numba/core/dispatcher.py", &["_compile_for_args"]),
];

/// How the name of a collection's span begins.
pub const GARBAGE_COLLECTION: &str = "garbage collection";

impl Landmark {
    pub fn of(file: &[u8], name: &[u8]) -> Option<Self> {
        let found = LANDMARKS
            .iter()
            .find(|(_, path, names)| is_one_of(file, name, path, names));
        found.map(|(landmark, ..)| *landmark)
    }
}

/// Whether `file` is `path` in some folder, and `name`, qualified, bare or Score-P's, is among `names`.
pub fn is_one_of(file: &[u8], name: &[u8], path: &str, names: &[&str]) -> bool {
    let bare = name
        .rsplit(|byte| b".:".contains(byte))
        .next()
        .unwrap_or(name);
    matches!(file.strip_suffix(path.as_bytes()), Some([] | [.., b'/']))
        && names.iter().any(|name| name.as_bytes() == bare)
}
