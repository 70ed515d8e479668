//! What a span is for, as far as its name tells.

use serde::{Deserialize, Serialize};

use crate::functions::{GARBAGE_COLLECTION, KnownFunction};
use crate::{api, starts_with_any};

/// The purpose of a span, in terms that hold for every vendor and framework.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    /// Nothing is known of its purpose.
    Plain,
    DataLoading,
    Compilation,
    GarbageCollection,
    /// Loads a module or starts a library.
    Import,
    Allocation,
    /// Frees memory, which returns only when the device has done all its work.
    Free,
    /// Returns when the device has done its work.
    Sync,
    /// Copies memory, and may return before or after the copy is done.
    Copy,
    /// Waits for another thread, or for whatever a descriptor brings.
    Wait,
    /// Waits for another process, be it by polling or on a socket.
    WaitForProcess,
    Checkpointing,
    /// Measures a model on held-out data, between the steps of its training.
    Evaluation,
    /// A lambda or a comprehension of the user's, which is part of the function around it.
    Anonymous,
    /// Runs a model forward or backward.
    Model,
    /// Serves one request.
    Request,
    /// Lasts until every rank has taken part.
    Collective,
    /// Starts a collective or a message, and may wait for it.
    CollectiveCall,
    /// Occurs once in each step of the program's main loop.
    Step(StepSource),
}

impl Role {
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Wait | Self::WaitForProcess)
    }

    /// Whether it is a framework's own work on a model: a pass through it, or the optimizer's.
    pub fn runs_model(self) -> bool {
        matches!(self, Self::Model | Self::Step(StepSource::Optimizer))
    }
}

/// The kinds of span that mark a step, ordered from the weakest evidence to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum StepSource {
    /// A function that a language model calls once for each token that it generates.
    Token,
    Optimizer,
    /// A function of the user's with a name such as `train_step`.
    Function,
    /// The function with which a training framework runs one batch.
    Framework,
    /// A marker with a name such as `step 12`.
    Marker,
    /// Step 0 of PyTorch's profiler.
    FirstProfiled,
    /// A later step of PyTorch's profiler. If a trace begins with one, it missed the start-up.
    Profiled,
}

/// The name of a span, with the kind of code that the name comes from.
#[derive(Clone, Copy, Debug)]
pub enum SpanName<'a> {
    Python {
        name: &'a str,
        file: &'a str,
        is_library: bool,
    },
    Native(&'a str),
    /// A call into a runtime or a communication library.
    Api(&'a str),
    /// A marker or an operator, whose name the program or its framework chose.
    Annotation(&'a str),
}

impl<'a> SpanName<'a> {
    fn text(self) -> &'a str {
        match self {
            Self::Python { name, .. }
            | Self::Native(name)
            | Self::Api(name)
            | Self::Annotation(name) => name,
        }
    }

    pub fn role(self) -> Role {
        // Tools differ in the kind of span that they give these two.
        if let Some(role) = api::mpi_role(self.text()) {
            return role;
        }
        if self.text().starts_with(GARBAGE_COLLECTION) {
            return Role::GarbageCollection;
        }
        match self {
            Self::Python {
                name,
                file,
                is_library,
            } => python_role(name, file, is_library),
            Self::Native(_) => Role::Plain,
            Self::Api(name) => api::runtime_role(name),
            Self::Annotation(name) => annotation_role(name),
        }
    }

    /// The name under which spans that do the same thing are added up. It has no step number, and
    /// is in the words that the library's users know.
    pub fn common_name(self) -> &'a str {
        const DATA_LOADER: &str = "enumerate(DataLoader)";
        let name = self.text();
        match (self.role(), self) {
            (Role::Import, Self::Python { .. }) => "import",
            (Role::GarbageCollection, _) if name.starts_with(GARBAGE_COLLECTION) => "gc",
            (Role::Step(StepSource::Optimizer), _) => "Optimizer.step",
            (Role::DataLoading, _) if name.starts_with(DATA_LOADER) => DATA_LOADER,
            (_, Self::Python { file, .. }) => KnownFunction::find(file.as_bytes(), name.as_bytes())
                .and_then(|known| known.feature)
                .unwrap_or(name),
            (Role::Step(_) | Role::Request, _) => {
                name.trim_matches(|character: char| !character.is_ascii_alphabetic())
            }
            _ => name,
        }
    }
}

fn python_role(name: &str, file: &str, is_library: bool) -> Role {
    if let Some(known) = KnownFunction::find(file.as_bytes(), name.as_bytes()) {
        return known.role;
    }
    match (name, name.rsplit(['.', ':']).next()) {
        ("Optimizer.profile_hook_step.<locals>.wrapper", _) => Role::Step(StepSource::Optimizer),
        ("<built-in function collect>", _) => Role::GarbageCollection,
        (_, Some("step" | "train_step" | "training_step")) if !is_library => {
            Role::Step(StepSource::Function)
        }
        (_, Some("<lambda>" | "<listcomp>" | "<dictcomp>" | "<setcomp>" | "<genexpr>"))
            if !is_library =>
        {
            Role::Anonymous
        }
        (_, Some("do_GET" | "do_POST" | "do_PUT")) => Role::Request,
        _ => Role::Plain,
    }
}

/// Native functions whose names contain one of these spin or block until other threads have come.
#[rustfmt::skip]
const NATIVE_WAITS: &[&str] = &[
    "gomp_barrier", "gomp_team_barrier", "GOMP_barrier", "__kmp_wait", "__kmp_flag", "kmp_flag_64",
    "pthread_barrier_wait", "pthread_cond_", "pthread_join",
];
/// OpenMP's runtimes are shipped without their inner names, and do little in them but spin.
const SPINNING_LIBRARIES: &[&str] = &["libgomp", "libomp", "libiomp"];

/// The role of a function that a sample found on a stack. `file` is its source, or else its binary.
/// A role of [`Role::Wait`] holds for a native function only while no code of the user's is below it.
pub fn of_sampled(name: &str, file: &str, is_library: bool) -> Role {
    if file.ends_with(".py") || file.starts_with('<') {
        return python_role(name, file, is_library);
    }
    let file_name = file.rsplit('/').next().unwrap_or(file);
    let spins = NATIVE_WAITS.iter().any(|part| name.contains(part))
        || [file_name, name]
            .iter()
            .any(|text| starts_with_any(text, SPINNING_LIBRARIES));
    let role = api::mpi_role(name.strip_prefix('P').unwrap_or(name));
    role.unwrap_or(if spins { Role::Wait } else { Role::Plain })
}

/// How a row of [`ANNOTATIONS`] compares its words with a name.
///
/// People write `Train Step 12`, `train_step` or `trainStep`. So most rows look at the name's
/// *letters*: what is left in lower case once all other characters are removed.
#[derive(Clone, Copy)]
enum Test {
    NameStarts,
    LettersAre,
    LettersStart,
    LettersEnd,
    LettersContain,
}

/// The first row that matches decides.
#[rustfmt::skip]
const ANNOTATIONS: &[(Role, Test, &[&str])] = &[
    (Role::Step(StepSource::Profiled), Test::LettersAre, &["profilerstep"]),
    (Role::Step(StepSource::Marker), Test::LettersAre, &["step", "trainstep", "trainingstep", "timestep", "iteration", "iter", "batch"]),
    (Role::Request, Test::LettersAre, &["request"]),
    (Role::Checkpointing, Test::LettersAre, &["checkpoint", "savecheckpoint"]),
    (Role::GarbageCollection, Test::LettersAre, &["gc", "pythongc", "gccollect"]),
    (Role::Sync, Test::LettersAre, &["atenitem", "atenlocalscalardense"]),
    (Role::Compilation, Test::LettersAre, &["compile", "dynamo", "torchcompile", "recompile", "compilation"]),
    (Role::CollectiveCall, Test::LettersAre, &["gloosend", "gloorecv", "gloorecvanysource"]),
    (Role::Step(StepSource::Optimizer), Test::NameStarts, &["Optimizer.step#"]),
    (Role::Collective, Test::NameStarts, &["gloo:", "mpi:"]),
    (Role::CollectiveCall, Test::NameStarts, &["c10d::"]),
    (Role::DataLoading, Test::LettersStart, &["dataload", "enumeratedataloader", "loaddata", "loadbatch", "nextbatch"]),
    (Role::DataLoading, Test::LettersEnd, &["dataloading", "dataloadernext"]),
    (Role::Compilation, Test::LettersContain, &["dynamotimed", "framecompile", "compileinner", "moduleloading", "functionloading"]),
];

fn annotation_role(name: &str) -> Role {
    let letters: String = name
        .chars()
        .filter(char::is_ascii_alphabetic)
        .map(|letter| letter.to_ascii_lowercase())
        .collect();
    let row = ANNOTATIONS.iter().find(|(_, test, words)| match test {
        Test::NameStarts => starts_with_any(name, words),
        Test::LettersAre => words.contains(&&*letters),
        Test::LettersStart => starts_with_any(&letters, words),
        Test::LettersEnd => words.iter().any(|word| letters.ends_with(word)),
        Test::LettersContain => words.iter().any(|word| letters.contains(word)),
    });
    match row.map_or(Role::Plain, |(role, ..)| *role) {
        Role::Step(StepSource::Profiled) if name.ends_with("#0") => {
            Role::Step(StepSource::FirstProfiled)
        }
        role => role,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_has_its_own_words_for_the_same_things() {
        for (role, names) in [
            (
                Role::Sync,
                "cudaStreamSynchronize hipEventSynchronize zeEventHostSynchronize clFinish",
            ),
            (
                Role::Allocation,
                "cudaFreeAsync cuMemCreate hipMalloc zeMemAllocDevice clCreateBuffer",
            ),
            (
                Role::Compilation,
                "cuModuleLoadData hipGraphInstantiate zeModuleCreate clBuildProgram",
            ),
            (
                Role::Copy,
                "cudaMemcpy hipMemcpyWithStream zeCommandListAppendMemoryCopy clEnqueueReadBuffer",
            ),
            (Role::Free, "cudaFree cudaFreeHost cuMemFree_v2 hipFree"),
            (Role::Collective, "MPI_Allreduce"),
            (
                Role::Plain,
                "cudaStreamWaitEvent cudaGraphAddMemcpyNode zeMemGetAllocProperties MPI_Iallreduce",
            ),
        ] {
            for name in names.split(' ') {
                assert_eq!(SpanName::Api(name).role(), role, "{name}");
            }
        }
    }

    #[test]
    fn running_compiled_code_is_not_compiling_it() {
        let role = |name| SpanName::Annotation(name).role();
        assert_eq!(
            role("_compile.compile_inner (dynamo_timed)"),
            Role::Compilation
        );
        assert_eq!(
            ["Torch-Compiled Region: 0/1", "CompiledFunction"].map(role),
            [Role::Plain; 2]
        );
    }

    #[test]
    fn spans_that_do_the_same_thing_share_a_name() {
        let next = SpanName::Python {
            name: "_BaseDataLoaderIter.__next__",
            file: "/env/site-packages/torch/utils/data/dataloader.py",
            is_library: true,
        };
        assert_eq!(
            (next.role(), next.common_name()),
            (Role::DataLoading, "enumerate(DataLoader)")
        );
        let first = SpanName::Annotation("ProfilerStep#0");
        assert_eq!(
            (first.role(), first.common_name()),
            (Role::Step(StepSource::FirstProfiled), "ProfilerStep")
        );
        assert_eq!(
            SpanName::Annotation("Train Step 12").common_name(),
            "Train Step"
        );
    }
}
