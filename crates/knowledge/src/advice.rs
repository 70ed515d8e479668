//! What to do about a cause, in the words of the library that is on the stack.

/// Each row has a cause by its name, a part of the path of one of a library's files, and the
/// advice. The first row that applies is taken.
#[rustfmt::skip]
const ADVICE: &[(&str, &str, &str)] = &[
    ("checkpointing", "/transformers/trainer", "Raise save_steps, or set save_only_model=True to leave out the optimizer's state."),
    ("checkpointing", "lightning/", "Raise every_n_train_steps of ModelCheckpoint, or save in the background with AsyncCheckpointIO."),
    ("checkpointing", "/orbax/", "Raise save_interval_steps, or save with an AsyncCheckpointer."),
    ("checkpointing", "torch/", "Save less often, or in the background with torch.distributed.checkpoint.async_save."),
    ("compilation", "/jax/", "Pad the inputs to a few fixed shapes, and apply jax.jit once, outside the loop."),
    ("compilation", "torch/_dynamo/", "Pad the inputs to fixed shapes, or mark the size that changes with torch._dynamo.mark_dynamic."),
    ("compilation", "/triton/", "Do not pass a value that changes as tl.constexpr or as a key of triton.autotune."),
    ("compilation", "/numba", "Define the function once, outside the loop, and call it with the same types each time."),
    ("compilation", "/cupy/", "Make each kernel once, outside the loop, and pass what changes as an argument."),
    ("evaluation", "/transformers/trainer", "Raise eval_steps, or evaluate on a sample of the data."),
    ("data loading", "/transformers/trainer", "Set dataloader_num_workers, or prepare the samples ahead of time."),
    ("data loading", "tensorflow/", "Give map a num_parallel_calls, and end the pipeline with prefetch."),
    ("launch bound", "/transformers/generation/", "Generate with cache_implementation=\"static\", which lets the step be compiled and replayed as a graph, or decode more sequences at once."),
    ("launch bound", "/jax/", "Put more of the step under one jax.jit, and its loops in jax.lax.scan."),
    ("launch bound", "/cupy/", "Fuse elementwise work with cupy.fuse, or capture the loop's body as a graph with Stream.begin_capture."),
    ("launch bound", "torch/", "Replay the step as a CUDA graph, as torch.compile(mode=\"reduce-overhead\") does, or use larger batches."),
    ("allocation", "torch/cuda/memory.py", "Do not call torch.cuda.empty_cache() in the loop: each step then allocates its memory anew."),
    ("blocking sync", "/jax/", "Read values back every few steps, and leave out block_until_ready."),
];

/// Returns the advice for a cause that arises under functions from these files, if there is any
/// that is more specific than the cause's own.
pub fn for_cause(cause: &str, files: &[String]) -> Option<&'static str> {
    let applies = |part: &str| files.iter().any(|file| file.contains(part));
    let row = ADVICE
        .iter()
        .find(|(known, part, _)| *known == cause && applies(part));
    row.map(|(.., advice)| *advice)
}
