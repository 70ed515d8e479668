//! Where each just-in-time compiler keeps the function that it is compiling and the arguments that
//! it compiles for, and the names under which a trace holds them.

use std::ffi::CStr;

use crate::functions::KnownFunction;

/// The keys of a compilation's arguments that say which function was compiled.
pub const NAME_KEY: &str = "compiled";
pub const FILE_KEY: &str = "compiled_file";
pub const LINE_KEY: &str = "compiled_line";
/// This key is present only if the compiled function is a library's.
pub const IN_LIBRARY_KEY: &str = "compiled_in_library";
/// This prefix and the name of an argument make the key of that argument's form, which is text such
/// as `float32[512,1024]`.
pub const ARGUMENT_PREFIX: &str = "argument ";
/// In a form, this comes between the type of a constant and the hash that stands for its value.
pub const VALUE_MARK: &str = " #";

/// A local variable, and then the attributes that lead from it to an object.
pub type Path = &'static [&'static CStr];

/// How to learn what a compiler is compiling, when its [`KnownFunction`] is entered.
pub struct Compiler {
    /// The file and the name of a function that runs only when something really is compiled.
    file: &'static str,
    function: &'static str,
    /// The bare name of the function whose local variables the paths start from. It is that same
    /// function, or one of its callers.
    pub frame: &'static str,
    /// Leads to the function that is compiled, or to its code object.
    pub compiled: Path,
    /// Leads to the tuple of its positional arguments.
    pub positional: Option<Path>,
    /// Leads to the dictionary of its named arguments.
    pub named: Option<Path>,
    pub constants: Constants,
    /// Whether a new shape needs a new compilation. If not, only the number of dimensions does.
    pub compiles_for_shape: bool,
    /// A module and a context manager in it, under which reading an array runs no code of the
    /// program's.
    pub quiet_context: Option<(&'static CStr, &'static CStr)>,
}

/// The arguments whose values a compiler builds into its code.
pub enum Constants {
    None,
    /// Every number, string and `bool` is a constant.
    Scalars,
    /// The program lists the constant arguments, by position and by name.
    Listed {
        positions: Path,
        names: Path,
    },
}

const COMPILERS: &[Compiler] = &[
    Compiler {
        file: "jax/_src/compiler.py",
        function: "compile_or_get_cached",
        frame: "cache_miss",
        compiled: &[c"fun"],
        positional: Some(&[c"args"]),
        named: Some(&[c"kwargs"]),
        constants: Constants::Listed {
            positions: &[c"jit_info", c"static_argnums"],
            names: &[c"jit_info", c"static_argnames"],
        },
        compiles_for_shape: true,
        quiet_context: None,
    },
    Compiler {
        file: "torch/_dynamo/convert_frame.py",
        function: "_compile",
        frame: "_compile",
        compiled: &[c"code"],
        positional: None,
        named: Some(&[c"locals"]),
        constants: Constants::Scalars,
        compiles_for_shape: true,
        quiet_context: Some((c"torch._C", c"DisableTorchFunction")),
    },
    Compiler {
        file: "numba/core/dispatcher.py",
        function: "_compile_for_args",
        frame: "_compile_for_args",
        compiled: &[c"self", c"py_func"],
        positional: Some(&[c"args"]),
        named: None,
        constants: Constants::None,
        compiles_for_shape: false,
        quiet_context: None,
    },
];

impl Compiler {
    /// Looks up the compiler that a function of this file and name belongs to.
    pub fn find(file: &[u8], name: &[u8]) -> Option<&'static Self> {
        let known = KnownFunction::find_feature(file, name)?;
        COMPILERS.iter().find(|compiler| {
            compiler.known_function() == Some(known) && name.ends_with(compiler.function.as_bytes())
        })
    }

    fn known_function(&self) -> Option<&'static KnownFunction> {
        KnownFunction::find_feature(self.file.as_bytes(), self.function.as_bytes())
    }
}

/// The array classes, by the end of the name that they have in C, each with the attributes that
/// lead from an instance to an object that has a `dtype` and a `shape`.
pub const ARRAY_CLASSES: &[(&str, Path)] = &[
    ("numpy.ndarray", &[]),
    ("TensorBase", &[]),
    ("ArrayImpl", &[c"aval"]),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_compiler_is_entered_through_a_known_function() {
        for compiler in COMPILERS {
            let file = format!("/site-packages/{}", compiler.file);
            let found = Compiler::find(file.as_bytes(), compiler.function.as_bytes());
            assert_eq!(found.map(|found| found.frame), Some(compiler.frame));
        }
    }
}
