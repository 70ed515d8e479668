//! The Python functions of libraries whose purpose lanescope knows.

use crate::role::Role::{self, CollectiveCall, Compilation, DataLoading, Import, Wait};

/// The name of each span that the agent records for a garbage collection begins with this.
pub const GARBAGE_COLLECTION: &str = "garbage collection";

/// One or more functions of a library's file that serve one purpose.
#[derive(Debug, PartialEq, Eq)]
pub struct KnownFunction {
    pub role: Role,
    /// The feature that the function implements, as its users call it. Findings show this name in
    /// place of the function's own, with the user's line that made the call.
    pub feature: Option<&'static str>,
    /// The file's path below the root of the standard library or of the installed packages.
    file: &'static str,
    /// The functions' names, without their class.
    names: &'static [&'static str],
}

const fn feature(
    role: Role,
    feature: &'static str,
    file: &'static str,
    names: &'static [&'static str],
) -> KnownFunction {
    KnownFunction {
        role,
        feature: Some(feature),
        file,
        names,
    }
}

const fn plain(role: Role, file: &'static str, names: &'static [&'static str]) -> KnownFunction {
    KnownFunction {
        role,
        feature: None,
        file,
        names,
    }
}

#[rustfmt::skip]
const FEATURES: &[KnownFunction] = &[
    feature(DataLoading, "enumerate(DataLoader)", "torch/utils/data/dataloader.py", &["__iter__", "__next__"]),
    feature(DataLoading, "tf.data", "tensorflow/python/data/ops/iterator_ops.py", &["__next__"]),
    feature(DataLoading, "IterableDataset", "datasets/iterable_dataset.py", &["__iter__"]),
    feature(Compilation, "torch.compile", "torch/_dynamo/convert_frame.py", &["_compile"]),
    feature(Compilation, "torch.compile", "torch/_inductor/compile_fx.py", &["compile_fx_inner"]),
    feature(Compilation, "torch.compile", "torch/_inductor/runtime/triton_heuristics.py", &["autotune_to_one_config"]),
    feature(Compilation, "cpp_extension", "torch/utils/cpp_extension.py", &["_jit_compile"]),
    feature(Compilation, "triton.jit", "triton/compiler/compiler.py", &["compile"]),
    feature(Compilation, "triton.autotune", "triton/runtime/autotuner.py", &["_bench"]),
    feature(Compilation, "jax.jit", "jax/_src/compiler.py", &["compile_or_get_cached"]),
    feature(Compilation, "numba.jit", "numba/core/dispatcher.py", &["_compile_for_args"]),
];

#[rustfmt::skip]
const OTHERS: &[KnownFunction] = &[
    plain(Import, "<frozen importlib._bootstrap>", &["_find_and_load"]),
    plain(Wait, "threading.py", &["wait", "join", "acquire"]),
    plain(Wait, "selectors.py", &["select"]),
    plain(Wait, "subprocess.py", &["wait", "communicate"]),
    plain(Wait, "multiprocessing/connection.py", &["wait", "recv", "recv_bytes"]),
    plain(Wait, "multiprocessing/process.py", &["join"]),
    plain(CollectiveCall, "torch/distributed/distributed_c10d.py", &[
        "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all",
        "all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather",
        "monitored_barrier", "recv", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter",
        "send",
    ]),
];

impl KnownFunction {
    /// Looks up a function by its file and name. The name may be bare, or qualified as in
    /// `Class.method` or `module:function`.
    pub fn find(file: &[u8], name: &[u8]) -> Option<&'static Self> {
        Self::find_feature(file, name).or_else(|| Self::find_in(OTHERS, file, name))
    }

    /// Looks only among the functions that have a [`feature`](Self::feature). The agent records the
    /// user's line behind each call of one.
    pub fn find_feature(file: &[u8], name: &[u8]) -> Option<&'static Self> {
        Self::find_in(FEATURES, file, name)
    }

    fn find_in(table: &'static [Self], file: &[u8], name: &[u8]) -> Option<&'static Self> {
        let bare_name = name.rsplit(|byte| b".:".contains(byte)).next()?;
        table.iter().find(|known| {
            matches!(
                file.strip_suffix(known.file.as_bytes()),
                Some([] | [.., b'/'])
            ) && known.names.iter().any(|name| name.as_bytes() == bare_name)
        })
    }
}
