//! Records each collection of the garbage collector as a call, with the line that set it off.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};

use lanescope_format::record::{Record, Site, SiteKind};
use lanescope_knowledge::functions::GARBAGE_COLLECTION;

use super::api::{Api, MethodDefinition, Object};
use super::layout::METH_FASTCALL;
use super::{INTERPRETER, Interpreter};
use crate::core::recorder::{self, StoredSite, Thread};
use crate::core::{clock, guard};
use crate::hook::libraries::{Library, functions};

/// An entry of `PyImport_Inittab`.
#[repr(C)]
struct BuiltInModule {
    name: *const c_char,
    initialize: Option<unsafe extern "C" fn() -> Object>,
}

functions! {
    struct Modules {
        built_in = c"PyImport_Inittab": usize;
        definition_type = c"PyModuleDef_Type": usize;
        new = c"PyModule_New": unsafe extern "C" fn(*const c_char) -> Object;
        execute = c"PyModule_ExecDef": unsafe extern "C" fn(Object, Object) -> c_int;
    }
}

/// The site of the collection that is running. Collections never overlap.
static UNDER_WAY: StoredSite = StoredSite::new();

/// Adds the agent's callback to `gc.callbacks`.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn install(Interpreter { api, .. }: &Interpreter) -> Option<()> {
    let definition = MethodDefinition {
        name: c"lanescope".as_ptr(),
        function: on_phase as *const (),
        flags: METH_FASTCALL,
        documentation: null(),
    };
    // SAFETY: the caller holds the GIL, the definition is never freed, and the format matches its
    // argument.
    unsafe {
        let callbacks = api.attribute(unimported_module(api, c"gc")?, c"callbacks")?;
        let callback = api.checked((api.new_function)(
            Box::leak(Box::new(definition)),
            null_mut(),
            null_mut(),
        ))?;
        api.checked((api.call_method)(
            callbacks,
            c"append".as_ptr(),
            c"O".as_ptr(),
            callback,
        ))
        .map(drop)
    }
}

/// Makes a built-in module without importing it. An import would show in `sys.modules`, in audit
/// hooks and under `-X importtime`.
///
/// # Safety
/// The caller must hold the GIL.
unsafe fn unimported_module(api: &Api, name: &CStr) -> Option<Object> {
    let modules = Modules::load(Library::GLOBAL).ok()?;
    // SAFETY: the caller holds the GIL, and the table ends with a null name.
    unsafe {
        let table = *(modules.built_in as *const *const BuiltInModule);
        let mut entries = (0..)
            .map(|index| &*table.add(index))
            .take_while(|entry| !entry.name.is_null());
        let made = api.checked(entries
            .find(|entry| CStr::from_ptr(entry.name) == name)?
            .initialize?())?;
        // A module with multi-phase initialisation returns only its definition, which must be
        // executed.
        if !api.has_type(made, modules.definition_type) {
            return Some(made);
        }
        let module = api.checked((modules.new)(name.as_ptr()))?;
        api.checked(if (modules.execute)(module, made) == 0 {
            module
        } else {
            null_mut()
        })
    }
}

/// The callback, which Python calls with `"start"` or `"stop"` and a dictionary about the
/// collection.
///
/// # Safety
/// Only the interpreter may call this, with `count` live objects at `arguments`.
unsafe extern "C" fn on_phase(_: Object, arguments: *const Object, count: isize) -> Object {
    // SAFETY: the callback is installed only after `INTERPRETER` is set, and is called with the
    // GIL. A program can pass it anything, so each type is checked.
    unsafe {
        let Interpreter {
            api, layout, none, ..
        } = INTERPRETER.get().unwrap_unchecked();
        guard::run(None, || {
            let &[phase, details] = (count == 2).then(|| &*arguments.cast::<[Object; 2]>())?;
            if api.is_text(phase) && *layout.text(phase) == *b"start" {
                let generation =
                    api.checked((api.dictionary_item)(details, c"generation".as_ptr()));
                let generation =
                    generation.filter(|number| api.has_type(*number, api.integer_type))?;
                begin((api.as_size)(generation, null_mut()))
            } else {
                end()
            }
        });
        (api.retain)(*none as Object);
        *none as Object
    }
}

fn begin(generation: isize) -> Option<()> {
    if recorder::is_paused() {
        return None;
    }
    let name = format!("{GARBAGE_COLLECTION} (generation {generation})");
    let site = recorder::define(Site {
        is_library: true,
        ..Site::named(SiteKind::Runtime, name.as_bytes())
    })?;
    Thread::current().enter_with(Record::EnterFrom {
        site,
        origin: super::origin(),
    });
    UNDER_WAY.set(site);
    Some(())
}

fn end() -> Option<()> {
    UNDER_WAY
        .take()
        .map(|site| Thread::current().exit(site, clock::now()))
}
