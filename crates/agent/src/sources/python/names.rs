//! Finds the parts of the name `MODULE:FUNCTION`, or `MODULE.CLASS:FUNCTION` where the function has
//! a `self`. Filters match such names, and a recording can ask for them in place of Python's own.

use std::os::unix::ffi::OsStringExt;

use super::Interpreter;
use super::api::Object;
use super::layout::CO_OPTIMIZED;

/// Returns the name of the module whose code is running.
///
/// # Safety
/// The caller must hold the GIL, and the function's frame must be the innermost.
pub unsafe fn module(Interpreter { api, layout, .. }: &Interpreter, file: &[u8]) -> Vec<u8> {
    // SAFETY: the caller holds the GIL, and the references are borrowed.
    unsafe {
        let globals = api.checked((api.current_globals)());
        let module = globals
            .and_then(|globals| api.checked((api.dictionary_item)(globals, c"__name__".as_ptr())));
        match module.filter(|name| api.is_text(*name)) {
            Some(name) => layout.text(name).into_owned(),
            None if file == b"<__array_function__ internals>" => {
                b"numpy.__array_function__".to_vec()
            }
            None => b"unknown".to_vec(),
        }
    }
}

/// Returns the bare name of the class of the running function's `self`, if it has one.
///
/// # Safety
/// The caller must hold the GIL, and the frame of `code` must be the innermost.
pub unsafe fn class_of_self(
    interpreter @ Interpreter { api, layout, .. }: &Interpreter,
    code: Object,
) -> Option<Vec<u8>> {
    // SAFETY: the caller holds the GIL, and each new reference is given back.
    unsafe {
        let flags = api.with_attribute(code, c"co_flags", |flags| (api.as_long)(flags))?;
        // Only a function has this flag, and not a class body or a module.
        let frame = api
            .checked((api.current_frame)())
            .filter(|_| flags & std::ffi::c_long::from(CO_OPTIMIZED) != 0)?;
        api.with_attribute(frame, c"f_locals", |locals| {
            let class = api
                .checked((api.mapping_item)(locals, c"self".as_ptr()))
                .map(|instance| {
                    let short = interpreter.type_name(instance).to_vec();
                    (api.release)(instance);
                    short
                });
            // Before 3.13 this is a copy that the frame keeps, and it would keep the arguments
            // alive.
            if layout.minor < 13 {
                (api.clear_dictionary)(locals);
            }
            class
        })?
    }
}

/// Makes a path absolute as `os.path.abspath` does: tidied as text, with no link followed.
pub fn absolute(file: &[u8]) -> Vec<u8> {
    let folder = if file.starts_with(b"/") {
        None
    } else {
        std::env::current_dir().ok()
    };
    let folder = folder.unwrap_or_default().into_os_string().into_vec();
    let mut parts = vec![&b""[..]];
    for part in [&folder, file]
        .into_iter()
        .flat_map(|path| path.split(|byte| *byte == b'/'))
    {
        match part {
            b"" | b"." => {}
            b".." => _ = parts.pop_if(|last| !last.is_empty()),
            _ => parts.push(part),
        }
    }
    parts.join(&b'/')
}

#[cfg(test)]
mod tests {
    #[test]
    fn paths_are_tidied_as_text() {
        assert_eq!(super::absolute(b"/../a//./b/../c.py"), b"/a/c.py");
    }
}
