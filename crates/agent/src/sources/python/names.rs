//! Finds the parts of the name `MODULE:FUNCTION`, or `MODULE.CLASS:FUNCTION` where the function has a
//! `self`. Filters match such names, and a recording can ask for them in place of Python's own.

use std::ffi::{CStr, c_char};
use std::os::unix::ffi::OsStringExt;

use super::api::{Object, TYPE_OFFSET};
use super::{Interpreter, field};

const TYPE_NAME_OFFSET: usize = 24;
/// `CO_OPTIMIZED`: a function, as against a class body or a module.
const IS_FUNCTION: std::ffi::c_long = 1;

/// Needs the GIL, and the function's frame on top.
pub unsafe fn module(Interpreter { api, layout, .. }: &Interpreter, file: &[u8]) -> Vec<u8> {
    // SAFETY: the caller's promise; the references are borrowed.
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

/// Needs the same.
pub unsafe fn class_of_self(
    Interpreter { api, layout, .. }: &Interpreter,
    code: Object,
) -> Option<Vec<u8>> {
    // SAFETY: the caller holds the GIL, and each new reference is given back.
    unsafe {
        let flags = api.with_attribute(code, c"co_flags", |flags| (api.as_long)(flags))?;
        let frame = api
            .checked((api.current_frame)())
            .filter(|_| flags & IS_FUNCTION != 0)?;
        api.with_attribute(frame, c"f_locals", |locals| {
            let class = api
                .checked((api.mapping_item)(locals, c"self".as_ptr()))
                .map(|instance| {
                    let name = CStr::from_ptr(field::<*const c_char>(
                        field(instance, TYPE_OFFSET),
                        TYPE_NAME_OFFSET,
                    ));
                    let short = name
                        .to_bytes()
                        .rsplit(|byte| *byte == b'.')
                        .next()
                        .unwrap_or_default()
                        .to_vec();
                    (api.release)(instance);
                    short
                });
            // Before 3.13 this is a copy that the frame keeps, and it would keep the arguments alive.
            if layout.minor < 13 {
                (api.clear_dictionary)(locals);
            }
            class
        })?
    }
}

/// As `os.path.abspath`: tidied as text, with no link followed.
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
