//! Wraps each of the C library's ways to start a program. The new program gets the agent's
//! variables back, and the launcher is told of a program that the agent cannot enter.

use std::ffi::{CStr, CString, c_char, c_int};

use lanescope_format::record::Text;
use lanescope_format::run::note::Fact;
use lanescope_sys::executable::{self, Obstacle};
use lanescope_sys::stack_text::StackPath;
use libc::{pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use super::child_environment::{lookup, with_mended};
use super::wait::while_blocked;
use crate::arch;
use crate::core::originals::{self, Originals};
use crate::core::os::{self, Strings};
use crate::core::session::Session;
use crate::core::{guard, life_cycle, recorder};

/// The ways in which a call names the program to run.
#[derive(Clone, Copy)]
enum Program {
    AtPath(*const c_char),
    OnSearchPath(*const c_char),
    InDescriptor(c_int),
}

impl Program {
    /// # Safety
    /// A pointer in `self` must be null or a C string.
    unsafe fn path(self) -> Option<StackPath> {
        // SAFETY: these are the program's own arguments, which the C library is about to read too.
        unsafe {
            let text = |pointer: *const c_char| {
                (!pointer.is_null()).then(|| CStr::from_ptr(pointer).to_bytes())
            };
            match self {
                Self::AtPath(path) => Some(StackPath::of(&[text(path)?])),
                Self::OnSearchPath(name) => {
                    executable::search(text(name)?, lookup(os::environment(), "PATH"))
                }
                Self::InDescriptor(file) => {
                    Some(StackPath::formatted(format_args!("/proc/self/fd/{file}")))
                }
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    ReplacesThisProgram,
    /// The child's pid will be stored here, unless this is null.
    MakesAChild(*mut pid_t),
}

/// Returns the path if its file can be run. Shells and Python try every folder of the search path
/// in turn, and most of those tries fail.
fn runnable(path: &Option<StackPath>) -> Option<&CStr> {
    path.as_ref()?
        .as_c_str()
        .filter(|path| executable::is_runnable(path))
}

/// Saves the recording if this program is about to be replaced. It returns what keeps the agent out
/// of the new program, if anything does.
///
/// # Safety
/// A pointer in `program` must be null or a C string.
#[inline(never)]
unsafe fn prepare(session: &Session, program: Program, effect: Effect) -> Option<Obstacle> {
    // SAFETY: the program's name is null or a C string.
    let path = unsafe { program.path() };
    let path = runnable(&path)?;
    let obstacle = executable::obstacle(path, &session.agent);
    if effect == Effect::ReplacesThisProgram {
        obstacle.inspect(|obstacle| note_helper(path, *obstacle, os::pid()));
        life_cycle::flush();
    }
    obstacle
}

fn note_helper(path: &CStr, obstacle: Obstacle, pid: u32) {
    if let Some(recorder) = recorder::current() {
        recorder.note(Fact::Helper {
            pid,
            program: Text(path.to_bytes()),
            obstacle,
        });
    }
}

/// # Safety
/// `program` must hold the program's own argument, and `child` must be null or where the child's
/// pid was stored.
#[inline(never)]
unsafe fn note_spawned_helper(
    program: Program,
    obstacle: Obstacle,
    child: *const pid_t,
) -> Option<()> {
    // SAFETY: the program's name is null or a C string, and `child` is null or holds the pid.
    let (path, pid) = unsafe { (program.path(), child.as_ref()) };
    note_helper(runnable(&path)?, obstacle, pid.map_or(0, |pid| *pid as u32));
    Some(())
}

/// # Safety
/// The arguments must be those of the program's own call.
unsafe fn start(
    program: Program,
    effect: Effect,
    environment: Strings,
    call: impl FnOnce(&Originals, Strings) -> c_int,
) -> c_int {
    let session = life_cycle::session();
    let Some(originals) = originals::get() else {
        return originals::unsupported();
    };
    let Some(session) = session else {
        return call(originals, environment);
    };
    // SAFETY: these are the program's own arguments, and they stay valid until its call returns.
    unsafe {
        let obstacle = guard::run(None, || prepare(session, program, effect));
        let preload = !obstacle.is_some_and(Obstacle::forbids_preload);
        let result = with_mended(&session.variables, environment, preload, |environment| {
            call(originals, environment)
        });
        if let (0, Some(obstacle), Effect::MakesAChild(child)) = (result, obstacle, effect) {
            guard::run(None, || note_spawned_helper(program, obstacle, child));
        }
        result
    }
}

/// Declares wrappers whose whole body passes the program's own arguments on.
macro_rules! wrappers {
    ($($(#[$attribute:meta])* fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$attribute])*
        unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            // SAFETY: the caller keeps the contract of the C function that this stands for.
            unsafe { $body }
        }
    )*};
}

wrappers! {
    fn by_path_with(path: *const c_char, arguments: Strings, environment: Strings) {
        start(Program::AtPath(path), Effect::ReplacesThisProgram, environment, |originals, environment| {
            (originals.execve)(path, arguments, environment)
        })
    }

    fn by_search_with(name: *const c_char, arguments: Strings, environment: Strings) {
        start(Program::OnSearchPath(name), Effect::ReplacesThisProgram, environment, |originals, environment| {
            (originals.execvpe)(name, arguments, environment)
        })
    }

    fn by_path(path: *const c_char, arguments: Strings) {
        by_path_with(path, arguments, os::environment())
    }

    fn by_search(name: *const c_char, arguments: Strings) {
        by_search_with(name, arguments, os::environment())
    }

    /// Takes `execle`'s arguments, in which the environment comes after the null that ends the
    /// others.
    fn with_environment_last(path: *const c_char, arguments: Strings) {
        by_path_with(path, arguments, (*arguments.add(os::strings(arguments).count() + 1)).cast())
    }

    #[unsafe(no_mangle)]
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) {
        by_path_with(path, arguments, environment)
    }

    #[unsafe(no_mangle)]
    fn execvpe(name: *const c_char, arguments: Strings, environment: Strings) {
        by_search_with(name, arguments, environment)
    }

    #[unsafe(no_mangle)]
    fn execv(path: *const c_char, arguments: Strings) {
        by_path(path, arguments)
    }

    #[unsafe(no_mangle)]
    fn execvp(name: *const c_char, arguments: Strings) {
        by_search(name, arguments)
    }

    #[unsafe(no_mangle)]
    fn fexecve(file: c_int, arguments: Strings, environment: Strings) {
        start(Program::InDescriptor(file), Effect::ReplacesThisProgram, environment, |originals, environment| {
            (originals.fexecve)(file, arguments, environment)
        })
    }

    #[unsafe(no_mangle)]
    fn posix_spawn(
        child: *mut pid_t,
        path: *const c_char,
        actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t,
        arguments: Strings,
        environment: Strings,
    ) {
        start(Program::AtPath(path), Effect::MakesAChild(child), environment, |originals, environment| {
            (originals.posix_spawn)(child, path, actions, attributes, arguments, environment)
        })
    }

    #[unsafe(no_mangle)]
    fn posix_spawnp(
        child: *mut pid_t,
        name: *const c_char,
        actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t,
        arguments: Strings,
        environment: Strings,
    ) {
        start(Program::OnSearchPath(name), Effect::MakesAChild(child), environment, |originals, environment| {
            (originals.posix_spawnp)(child, name, actions, attributes, arguments, environment)
        })
    }
}

arch::define_variadic_exec!(execl => by_path, execlp => by_search, execle => with_environment_last);

/// `system` and `popen` hand the process's own environment to the shell, out of the agent's reach.
/// Where that lacks our variables, the command is prefixed with their exports.
///
/// # Safety
/// `command` must be null or a C string.
unsafe fn with_exports(command: *const c_char) -> Option<CString> {
    let session = life_cycle::session().filter(|_| !command.is_null())?;
    let mut script = Vec::new();
    for variable in &session.variables {
        // SAFETY: the C library keeps the process's environment valid.
        if let Some(parts) = variable.mend(unsafe { lookup(os::environment(), variable.name) }) {
            let value = parts.concat();
            let quoted = shlex::bytes::try_quote(&value).ok()?;
            script.extend([b"export ", variable.name.as_bytes(), b"=", &quoted, b"; "].concat());
        }
    }
    // SAFETY: the command is a C string, since it is not null.
    let command = unsafe { CStr::from_ptr(command) };
    CString::new([&script, command.to_bytes()].concat())
        .ok()
        .filter(|_| !script.is_empty())
}

/// Calls `call` with the command for the shell. A raw pointer holds the prefixed command, so that a
/// cancelled thread unwinds past nothing to drop.
///
/// # Safety
/// `command` must be null or a C string.
unsafe fn run_in_shell<T>(command: *const c_char, call: impl FnOnce(*const c_char) -> T) -> T {
    // SAFETY: the command is null or a C string. The prefixed one is freed once, after its last
    // use.
    unsafe {
        let prefixed = guard::run(None, || with_exports(command).map(CString::into_raw));
        let result = call(prefixed.map_or(command, <*mut c_char>::cast_const));
        guard::run((), || {
            drop(prefixed.map(|prefixed| CString::from_raw(prefixed)))
        });
        result
    }
}

/// # Safety
/// The caller must keep the contract of the C library's `system`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn system(command: *const c_char) -> c_int {
    let Some(originals) = originals::get() else {
        return originals::unsupported();
    };
    // SAFETY: this is the program's own call, passed on.
    unsafe {
        run_in_shell(command, |command| {
            while_blocked(|| (originals.system)(command))
        })
    }
}

/// # Safety
/// The caller must keep the contract of the C library's `popen`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn popen(command: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    let Some(originals) = originals::get() else {
        return std::ptr::null_mut();
    };
    // SAFETY: this is the program's own call, passed on.
    unsafe { run_in_shell(command, |command| (originals.popen)(command, mode)) }
}
