//! The functions of CPython that the agent calls, found at run time so that one library serves every version.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::field;
use crate::hook::libraries::functions;

/// A `PyObject`, or any other structure of the interpreter's.
pub type Object = *mut c_void;
pub type AuditHook = unsafe extern "C" fn(*const c_char, Object, *mut c_void) -> c_int;

pub const TYPE_OFFSET: usize = 8;
/// `METH_FASTCALL`.
pub const TAKES_ARRAY: c_int = 0x80;
/// `METH_O`.
pub const TAKES_ONE_ARGUMENT: c_int = 8;
const TUPLE_LEN_OFFSET: usize = 16;

/// `PyMemAllocatorEx`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Allocator {
    pub context: usize,
    others: [usize; 3],
    pub free: Option<unsafe extern "C" fn(usize, *mut c_void)>,
}

/// `PyMethodDef`.
#[repr(C)]
pub struct MethodDefinition {
    pub name: *const c_char,
    pub function: *const (),
    pub flags: c_int,
    pub documentation: *const c_char,
}

functions! {
    pub struct Api {
        add_audit_hook = c"PySys_AddAuditHook": unsafe extern "C" fn(AuditHook, *mut c_void) -> c_int;
        add_pending_call = c"Py_AddPendingCall":
            unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void) -> c_int, *mut c_void) -> c_int;
        at_exit = c"Py_AtExit": unsafe extern "C" fn(unsafe extern "C" fn()) -> c_int;
        is_initialized = c"Py_IsInitialized": unsafe extern "C" fn() -> c_int;
        this_thread_state = c"PyGILState_GetThisThreadState": unsafe extern "C" fn() -> Object;
        current_interpreter = c"PyInterpreterState_Get": unsafe extern "C" fn() -> Object;
        main_interpreter = c"PyInterpreterState_Main": unsafe extern "C" fn() -> Object;
        get_allocator = c"PyMem_GetAllocator": unsafe extern "C" fn(c_int, *mut Allocator);
        set_allocator = c"PyMem_SetAllocator": unsafe extern "C" fn(c_int, *const Allocator);
        request_code_slot = c"PyUnstable_Eval_RequestCodeExtraIndex" | c"_PyEval_RequestCodeExtraIndex":
            unsafe extern "C" fn(Option<unsafe extern "C" fn(*mut c_void)>) -> isize;
        set_code_slot = c"PyUnstable_Code_SetExtra" | c"_PyCode_SetExtra":
            unsafe extern "C" fn(Object, isize, usize) -> c_int;
        new_empty_code = c"PyCode_NewEmpty": unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> Object;
        address_to_line = c"PyCode_Addr2Line": unsafe extern "C" fn(Object, c_int) -> c_int;
        new_function = c"PyCFunction_NewEx": unsafe extern "C" fn(*const MethodDefinition, Object, Object) -> Object;
        new_tuple = c"PyTuple_Pack": unsafe extern "C" fn(isize, ...) -> Object;
        call = c"PyObject_CallFunctionObjArgs": unsafe extern "C-unwind" fn(Object, ...) -> Object;
        call_method = c"PyObject_CallMethod": unsafe extern "C" fn(Object, *const c_char, *const c_char, ...) -> Object;
        get_attribute = c"PyObject_GetAttrString": unsafe extern "C" fn(Object, *const c_char) -> Object;
        dictionary_item = c"PyDict_GetItemString": unsafe extern "C" fn(Object, *const c_char) -> Object;
        mapping_item = c"PyMapping_GetItemString": unsafe extern "C" fn(Object, *const c_char) -> Object;
        clear_dictionary = c"PyDict_Clear": unsafe extern "C" fn(Object);
        current_frame = c"PyEval_GetFrame": unsafe extern "C" fn() -> Object;
        current_globals = c"PyEval_GetGlobals": unsafe extern "C" fn() -> Object;
        tuple_item = c"PyTuple_GetItem": unsafe extern "C" fn(Object, isize) -> Object;
        as_long = c"PyLong_AsLong": unsafe extern "C" fn(Object) -> std::ffi::c_long;
        as_size = c"PyNumber_AsSsize_t": unsafe extern "C" fn(Object, Object) -> isize;
        system_object = c"PySys_GetObject": unsafe extern "C" fn(*const c_char) -> Object;
        retain = c"Py_IncRef": unsafe extern "C" fn(Object);
        release = c"Py_DecRef": unsafe extern "C" fn(Object);
        clear_error = c"PyErr_Clear": unsafe extern "C" fn();
        none = c"_Py_NoneStruct": usize;
        code_type = c"PyCode_Type": usize;
        built_in_type = c"PyCFunction_Type": usize;
        integer_type = c"PyLong_Type": usize;
        text_type = c"PyUnicode_Type": usize;
        method_descriptor_type = c"PyMethodDescr_Type": usize;
    }
}

/// Each of these needs the GIL, and live objects.
impl Api {
    /// Turns a null result into `None`, and forgets its exception.
    pub unsafe fn checked(&self, result: Object) -> Option<Object> {
        if result.is_null() {
            // SAFETY: the caller holds the GIL.
            unsafe { (self.clear_error)() };
        }
        Some(result).filter(|result| !result.is_null())
    }

    /// A module that is already imported.
    pub unsafe fn module(&self, name: &CStr) -> Option<Object> {
        // SAFETY: the caller holds the GIL; both references are borrowed.
        unsafe {
            let modules = self.checked((self.system_object)(c"modules".as_ptr()))?;
            self.checked((self.dictionary_item)(modules, name.as_ptr()))
        }
    }

    /// The reference is kept for good: these are a few objects, each looked up once.
    pub unsafe fn attribute(&self, object: Object, name: &CStr) -> Option<Object> {
        // SAFETY: the caller holds the GIL.
        unsafe { self.checked((self.get_attribute)(object, name.as_ptr())) }
    }

    pub unsafe fn with_attribute<T>(
        &self,
        object: Object,
        name: &CStr,
        work: impl FnOnce(Object) -> T,
    ) -> Option<T> {
        // SAFETY: the caller holds the GIL, and the reference is this function's own.
        unsafe {
            let value = self.attribute(object, name)?;
            let result = work(value);
            (self.release)(value);
            Some(result)
        }
    }

    /// The definition behind a built-in function that has these calling `flags`. It is read at each call, so
    /// changing its function wraps the built-in for every caller.
    pub unsafe fn definition_of(
        &self,
        function: Object,
        flags: c_int,
    ) -> Option<&'static mut MethodDefinition> {
        const DEFINITION_OFFSET: usize = 16;
        // SAFETY: a built-in points to its definition, which is static and writable.
        unsafe {
            let definition = self
                .has_type(function, self.built_in_type)
                .then(|| field::<*mut MethodDefinition>(function, DEFINITION_OFFSET));
            definition?
                .as_mut()
                .filter(|definition| definition.flags == flags)
        }
    }

    pub unsafe fn items(&self, tuple: Object) -> impl Iterator<Item = Object> {
        // SAFETY: the caller passes a tuple, and the indices are within it.
        unsafe {
            (0..field(tuple, TUPLE_LEN_OFFSET)).map(move |index| (self.tuple_item)(tuple, index))
        }
    }

    /// Needs no GIL.
    pub unsafe fn has_type(&self, object: Object, type_address: usize) -> bool {
        // SAFETY: every object starts with its count and its type.
        unsafe { field::<usize>(object, TYPE_OFFSET) == type_address }
    }

    pub unsafe fn is_text(&self, object: Object) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.has_type(object, self.text_type) }
    }
}
