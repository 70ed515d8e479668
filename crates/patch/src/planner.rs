//! Decides, for each function that a selection takes, how to patch it or why not to.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use iced_x86::Instruction;
use lanescope_symbols::{Binary, Elf, Symbol};
use object::{Architecture, Object, ObjectKind, ObjectSymbol};

use crate::code::Code;
use crate::entry::Function;
use crate::frames::UnwindTables;
use crate::matcher::{Matcher, Wanted};
use crate::survey::Survey;
use crate::{Obstacle, Patch, Refusal};

/// The function that code built with `-finstrument-functions` calls first.
pub const ENTRY_HOOK: &str = "__cyg_profile_func_enter";

/// The beginnings of the names of the C runtime's files.
const C_RUNTIME: [&str; 17] = [
    "ld-",
    "linux-vdso",
    "libc.so",
    "libc-2.",
    "libpthread.so",
    "libpthread-2.",
    "libdl.so",
    "libdl-2.",
    "librt.so",
    "librt-2.",
    "libgcc_s",
    "libunwind",
    "libasan",
    "liblsan",
    "libtsan",
    "libclang_rt",
    "liblanescope-agent",
];

const START_UP_CODE: [&[u8]; 8] = [
    b"_start",
    b"_init",
    b"_fini",
    b"_dl_relocate_static_pie",
    b"frame_dummy",
    b"register_tm_clones",
    b"deregister_tm_clones",
    b"__do_global_dtors_aux",
];

/// The runtimes that find their way through the stack by return addresses, each with a function by
/// which it is known.
const STACK_WALKERS: [(&str, &[u8]); 7] = [
    ("Go", b"crosscall2"),
    ("Go", b"runtime.goexit"),
    ("OCaml", b"caml_start_program"),
    ("Haskell", b"hs_init_ghc"),
    ("V8", b"_ZN2v87Isolate10GetCurrentEv"),
    ("a Java virtual machine", b"JVM_GC"),
    ("code with split stacks", b"__morestack"),
];

/// Parts of the symbols of a sanitizer's runtime, which may be linked into the program.
const SANITIZERS: [&str; 8] = [
    "__sanitizer",
    "__intercept",
    "__asan",
    "__lsan",
    "__msan",
    "__tsan",
    "__ubsan",
    "__hwasan",
];

pub struct Verdict<'a> {
    pub symbol: Symbol<'a>,
    pub instructions: usize,
    pub patch: Result<Patch, Obstacle>,
}

pub fn is_c_runtime(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    C_RUNTIME
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}

pub(crate) fn check_kind(elf: &Elf, path: &Path) -> Result<(), Refusal> {
    if elf.architecture() != Architecture::X86_64 {
        Err(Refusal::Foreign)
    } else if !matches!(elf.kind(), ObjectKind::Executable | ObjectKind::Dynamic) {
        Err(Refusal::NotLoadable)
    } else if is_c_runtime(path) {
        Err(Refusal::CRuntime)
    } else {
        Ok(())
    }
}

/// Returns a verdict on each function that the matcher takes, in order of address. `keeps` has the
/// last word on each symbol.
pub fn judge<'a>(
    binary: &'a Binary,
    path: &Path,
    matcher: &Matcher,
    keeps: impl Fn(&[u8]) -> bool,
) -> Result<Vec<Verdict<'a>>, Refusal> {
    let elf = binary.elf()?;
    let symbols = binary.functions()?;
    check_kind(&elf, path)?;
    let module = matcher.judge_module(path);
    let choose = |aliases: &[Symbol<'a>]| {
        let size = aliases.iter().map(|symbol| symbol.size).max()?;
        aliases
            .iter()
            .filter(|_| module != Wanted::No)
            .find_map(|symbol| {
                let wanted = matcher.judge_function(symbol.name);
                (wanted != Wanted::No && keeps(symbol.name))
                    .then_some((Symbol { size, ..*symbol }, wanted.max(module)))
            })
    };
    let chosen: Vec<_> = symbols
        .chunk_by(|one, next| one.address == next.address)
        .filter_map(choose)
        .collect();
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let holds = |name: &[u8]| symbols.iter().any(|symbol| symbol.name == name);
    if let Some((runtime, _)) = STACK_WALKERS.iter().find(|(_, name)| holds(name)) {
        return Err(Refusal::WalksItsStack(runtime));
    }

    let imports = |name| {
        elf.dynamic_symbols()
            .any(|symbol| symbol.is_undefined() && symbol.name() == Ok(name))
    };
    if ["mcount", "_mcount", "__fentry__"].into_iter().any(imports) {
        return Err(Refusal::Profiled);
    }

    let code = Code::new(&elf)?;
    let mut tables = UnwindTables::new(&elf);
    let is_sanitizers = |symbol: &&Symbol| {
        str::from_utf8(symbol.name)
            .is_ok_and(|name| SANITIZERS.iter().any(|part| name.contains(part)))
    };
    let has_sanitizer = holds(b"__sanitizer_set_report_path");
    let mut planner = Planner {
        survey: Survey::new(&elf, &code, &symbols, &mut tables),
        tables,
        has_hooks: imports(ENTRY_HOOK),
        may_move_loops: !imports("pthread_setcanceltype"),
        sanitizers: symbols
            .iter()
            .filter(|symbol| has_sanitizer && is_sanitizers(symbol))
            .map(|symbol| symbol.address)
            .collect(),
        code,
        matcher,

        instructions: Vec::new(),
    };
    let mut verdicts: Vec<_> = chosen
        .iter()
        .map(|(symbol, wanted)| planner.judge(*symbol, *wanted, false))
        .collect();
    // Those that did not fit may get a springboard. Only now is it known which padding the
    // functions beside them do not need.
    for (verdict, (symbol, wanted)) in verdicts.iter_mut().zip(chosen) {
        if matches!(
            verdict.patch,
            Err(Obstacle::TooShort | Obstacle::EnteredEarly | Obstacle::Immovable)
        ) && let Ok(patch) = planner.judge(symbol, wanted, true).patch
        {
            verdict.patch = Ok(patch);
        }
    }
    Ok(verdicts)
}

struct Planner<'a> {
    code: Code<'a>,
    survey: Survey,
    tables: UnwindTables<'a>,
    has_hooks: bool,
    may_move_loops: bool,
    /// The addresses of the sanitizers' functions, in order.
    sanitizers: Vec<u64>,
    matcher: &'a Matcher,
    /// The instructions of the function at hand.
    instructions: Vec<Instruction>,
}

impl Planner<'_> {
    fn judge<'a>(
        &mut self,
        mut symbol: Symbol<'a>,
        wanted: Wanted,
        may_spring: bool,
    ) -> Verdict<'a> {
        if symbol.size == 0 {
            symbol.size = self
                .tables
                .end_of(symbol.address)
                .map_or(0, |end| end - symbol.address);
        }
        let end = symbol.address.saturating_add(symbol.size);
        let end = self
            .code
            .section_of(symbol.address)
            .map_or(symbol.address, |section| section.end.min(end));
        self.instructions.clear();
        self.instructions
            .extend(self.code.decoder(symbol.address..end));
        let patch = self.check(symbol, wanted).and_then(|()| {
            let function = Function {
                symbol: symbol.name,
                instructions: &self.instructions,
                may_move_loops: self.may_move_loops,
            };
            function.patch(&self.code, &mut self.survey, may_spring)
        });
        Verdict {
            symbol,
            instructions: self.instructions.len(),
            patch,
        }
    }

    fn check(&mut self, symbol: Symbol, wanted: Wanted) -> Result<(), Obstacle> {
        let is_small = self.instructions.len() < self.matcher.min_instructions
            || symbol.size < self.matcher.min_bytes;
        let is_cold_part = symbol
            .name
            .split(|byte| *byte == b'.')
            .skip(1)
            .any(|suffix| suffix == b"cold");
        if is_cold_part || START_UP_CODE.contains(&symbol.name) {
            Err(Obstacle::NoFunction)
        } else if self.sanitizers.binary_search(&symbol.address).is_ok() {
            Err(Obstacle::Sanitizer)
        } else if is_small && wanted != Wanted::Always {
            Err(Obstacle::BelowLimit)
        } else if self.instructions.iter().any(Instruction::is_invalid) {
            Err(Obstacle::Undecodable)
        } else {
            // The hooks are given the return address.
            self.tables
                .check(&self.instructions)
                .map_err(|obstacle| match obstacle {
                    Obstacle::UsesReturnAddress if self.has_hooks => Obstacle::HasHooks,
                    other => other,
                })?;
            let passes_it = self.survey.pass_return_address.contains(&symbol.address);
            if passes_it {
                Err(Obstacle::PassesReturnAddress)
            } else {
                Ok(())
            }
        }
    }
}
