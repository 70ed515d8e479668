//! Turns linker symbols into the names that people wrote.

use std::borrow::Cow;

/// Returns the C++, Rust or gfortran name behind `symbol`, or `symbol` itself if it is not mangled
/// or cannot be read.
pub fn demangle(symbol: &str) -> Cow<'_, str> {
    let in_module = symbol
        .strip_prefix("__")
        .and_then(|rest| rest.split_once("_MOD_"));
    if let Some((module, name)) =
        in_module.filter(|(module, _)| !module.contains(char::is_uppercase))
    {
        return format!("{module}::{name}").into();
    }
    // Rust's older scheme is C++'s with a hash at the end.
    let is_rust = symbol.starts_with("_R")
        || symbol
            .split('.')
            .next()
            .unwrap_or(symbol)
            .rsplit_once("17h")
            .is_some_and(|(_, hash)| hash.len() == 17)
        || symbol.contains('$');
    if is_rust && let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}").into();
    }
    let parsed = symbol
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(symbol).ok())
        .flatten();
    let Some(name) = parsed.and_then(|symbol| symbol.demangle().ok()) else {
        return symbol.into();
    };
    // SYCL names a kernel by the symbol of its type's name.
    name.strip_prefix("typeinfo name for ")
        .unwrap_or(&name)
        .to_owned()
        .into()
}

/// Returns a symbol without what a compiler has added for its copy of a whole function. A part that
/// was split off keeps its suffix, since the rest calls it.
pub fn original(symbol: &str) -> &str {
    const COPIES: [&str; 5] = [
        ".isra.",
        ".constprop.",
        ".lto_priv.",
        ".llvm.",
        ".localalias",
    ];
    let end = COPIES
        .iter()
        .filter_map(|suffix| symbol.find(suffix))
        .min()
        .filter(|_| !symbol.contains(".part."));
    &symbol[..end.unwrap_or(symbol.len())]
}

/// Returns the ways in which a user may write a function: as [`demangle`] does, and with no return
/// type, parameters or suffix of a compiler's copy.
pub fn spellings(symbol: &str) -> Vec<Cow<'_, str>> {
    let whole = demangle(symbol);
    let plain = symbol.split('.').next().unwrap_or(symbol);
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    let bare = match whole.contains('(') {
        true => cpp_demangle::Symbol::new(plain)
            .ok()
            .and_then(|parsed| parsed.demangle_with_options(&options).ok()),
        false => (plain != symbol).then(|| demangle(plain).into_owned()),
    };
    [whole].into_iter().chain(bare.map(Cow::from)).collect()
}

/// Returns a C++ name without its return type, template arguments and parameters, for where room is
/// short.
pub fn shorten(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let mut depth = 0_usize;
    let outermost = name.chars().filter(|character| {
        let was_outside = depth == 0;
        match character {
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ => return was_outside,
        }
        false
    });
    let outermost: String = outermost.collect();
    // A name such as `copy HtoD (pageable)` ends in a remark, and not in parameters.
    let has_remark = name
        .split_once(" (")
        .is_some_and(|(before, _)| !before.contains(['<', '(']));
    match outermost.split_whitespace().next_back() {
        Some(last) if name.ends_with(')') && !has_remark || name.starts_with("void ") => {
            last.into()
        }
        _ => name,
    }
}

/// Shortens a name as [`shorten`] does, and drops its namespaces too.
pub fn truncate(name: &str) -> String {
    shorten(name).rsplit("::").next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_change() {
        assert_eq!(demangle("_Z4tickPi"), "tick(int*)");
        assert_eq!(demangle("_ZTSN4blas4GemmIfEE"), "blas::Gemm<float>");
        assert_eq!(
            demangle("_ZN4demo5solve17h0123456789abcdefE.llvm.12"),
            "demo::solve"
        );
        assert_eq!(demangle("_RNvCs1234_4demo5solve"), "demo::solve");
        assert_eq!(demangle("__solver_MOD_relax"), "solver::relax");
        for name in ["f", "triton_poi_fused_0", "_Znot"] {
            assert_eq!(demangle(name), name);
        }
    }

    #[test]
    fn casts_among_template_arguments_are_no_remark() {
        assert_eq!(shorten("draw(engine<long, (long)32>&)"), "draw");
        assert_eq!(shorten("copy HtoD (pageable)"), "copy HtoD (pageable)");
    }

    #[test]
    fn a_function_may_be_written_without_its_parameters() {
        assert_eq!(
            spellings("_ZNK2ns4Grid4stepEi"),
            ["ns::Grid::step(int) const", "ns::Grid::step"]
        );
        assert_eq!(spellings("_Z3addIiET_S0_.isra.0")[1], "add<int>");
        assert_eq!(
            spellings("solve.constprop.0"),
            ["solve.constprop.0", "solve"]
        );
        assert_eq!(
            spellings("_ZN4demo5solve17h0123456789abcdefE"),
            ["demo::solve"]
        );
        assert_eq!(
            ["f.isra.0", "f.constprop.0.part.0"].map(original),
            ["f", "f.constprop.0.part.0"]
        );
    }

    #[test]
    fn short_names_keep_what_tells_them_apart() {
        assert_eq!(
            shorten("void at::native::(anonymous namespace)::fill<4, Op<float> >(int, char*)"),
            "at::native::fill"
        );
        assert_eq!(shorten("tick(int*)"), "tick");
        for name in ["sm80_gemm_nn", "copy HtoD (pageable)"] {
            assert_eq!(shorten(name), name);
        }
    }
}
