//! MPI, for `--mpi`. The agent exports no MPI function: it takes the place of the library's own as
//! that is loaded, under both names of each. So C, Fortran and mpi4py are all seen, and so is what
//! a PMPI tool passes on.

mod abi;
mod call;
mod communicators;
mod functions;
mod requests;
mod sizes;

use std::ffi::CString;
use std::path::Path;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lanescope_format::loss::LossCode;
use lanescope_symbols::Binary;

use self::abi::{Family, Library};
use crate::core::life_cycle;
use crate::core::recorder::{self, report_once};
use crate::core::session::Session;
use crate::core::source::Source;
use crate::hook::exports::Interposer;
use crate::hook::objects::{self, Object};

/// How the file name of every MPI library begins.
const LIBRARY: &str = "libmpi";

static HOOKED: AtomicPtr<Library> = AtomicPtr::new(std::ptr::null_mut());

/// The source of MPI's calls and messages.
pub struct Mpi;

impl Source for Mpi {
    fn start(&self, session: &'static Session) {
        report_if_linked_statically(session);
    }

    fn library_loaded(&self, library: &Object) {
        if library.has_name(LIBRARY) {
            enter_library(library);
        }
    }
}

fn library() -> Option<&'static Library> {
    // SAFETY: the pointer is null or comes from a box that is never freed.
    unsafe { HOOKED.load(Acquire).as_ref() }
}

fn enter_library(object: &Object) {
    const FIX: &str = "use one MPI library, of the family of Open MPI or of MPICH";
    // A function that has been redirected lies in the agent.
    let is_new = |object: &Object| {
        object
            .export(c"PMPI_Send")
            .map(|send| object.contains(send.cast()))
    };
    if is_new(object) != Some(true)
        || !life_cycle::session().is_some_and(|session| session.settings.options.mpi)
    {
        return;
    }
    let mut has_another = false;
    objects::find(|other| {
        has_another = library().is_some_and(|hooked| other.contains(hooked.some_address()))
            && is_new(other) == Some(false);
        has_another
    });
    match Family::of(object).and_then(|family| Library::load(object, family)) {
        _ if has_another => report_once!(
            LossCode::CollectivesMissing,
            "the calls of a second MPI library were not recorded",
            FIX
        ),
        None => report_once!(
            LossCode::CollectivesMissing,
            format!(
                "MPI calls were not recorded: {} has an unknown ABI",
                object.path().display()
            ),
            FIX
        ),
        Some(library) => {
            HOOKED.store(Box::into_raw(Box::new(library)), Release);
            redirect(object);
        }
    }
}

/// Reports an MPI library that is linked into the program, and so has no exports to take over. Only
/// a rank's symbols are searched.
fn report_if_linked_statically(session: &Session) {
    let has_own_library = || {
        let program = Binary::open(Path::new("/proc/self/exe")).ok()?;
        Some(
            program
                .functions()
                .ok()?
                .iter()
                .any(|function| function.name == b"PMPI_Comm_rank"),
        )
    };
    let is_unhooked_rank =
        session.settings.options.mpi && session.identity.rank.is_some() && library().is_none();
    if is_unhooked_rank && has_own_library() == Some(true) {
        recorder::report_loss(
            LossCode::CollectivesMissing,
            "MPI calls were not recorded: the library is linked into the program",
            "link MPI as a shared library",
        );
    }
}

fn redirect(library: &Object) {
    let mut interposer = Interposer::of(library);
    functions::each(&mut |name, function, wrapper| {
        let names =
            [format!("P{name}"), name.into()].map(|name| CString::new(name).unwrap_or_default());
        let Some(profiled) = library.export(&names[0]) else {
            return;
        };
        function.original.store(profiled.addr(), Relaxed);
        // SAFETY: the wrapper takes the function's parameters.
        names
            .iter()
            .for_each(|name| unsafe { interposer.redirect(name, wrapper) });
    });
    if !interposer.finish() {
        report_once!(
            LossCode::CollectivesMissing,
            "MPI calls are missing: the library could not be hooked",
            "please report this"
        );
    }
}
