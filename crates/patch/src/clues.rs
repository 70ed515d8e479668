//! Finds words that a mangled symbol must hold if its name is to match a pattern.
//!
//! A large program loads a million symbols. Looking for such a word is far cheaper than demangling
//! each of them.

/// The words that demanglers write though a symbol does not spell them out.
const IMPLIED: &str = "void wchar_t bool unsigned signed short int long __int128 __float128 double decimal half \
    char8_t char16_t char32_t auto decltype nullptr_t const volatile restrict complex imaginary __vector _Float \
    _BitInt _Accum _Fract _Sat bfloat16_t std allocator basic_string basic_istream basic_ostream basic_iostream \
    char_traits operator new delete co_await sizeof alignof typeid noexcept throw static_cast dynamic_cast \
    const_cast reinterpret_cast anonymous namespace lambda unnamed type clone non virtual covariant override \
    thunk offset return for TLS init wrapper function guard variable reference temporary construction vtable VTT \
    typeinfo name transaction transaction_safe string literal default arg abi parm this true false ull template \
    closure shim dyn mut unsafe extern str usize isize constant global constructors destructors keyed";

/// Returns a word for each alternative of `pattern`, or `None` if any has none or uses syntax that
/// is not followed here.
pub fn of(pattern: &str) -> Option<Vec<String>> {
    if pattern.replace("(?:", "").contains("(?") || pattern.contains('[') && pattern.contains('|') {
        return None;
    }
    // Whatever is optional, grouped or special becomes a space.
    let mut plain = String::new();
    let mut depth = 0_usize;
    let mut rest = pattern.chars();
    while let Some(character) = rest.next() {
        match character {
            '[' => break,
            '\\' if rest.next().is_some_and(|escaped| {
                escaped.is_alphanumeric() && !"bBdDsSwW".contains(escaped)
            }) =>
            {
                return None;
            }
            '(' => depth += 1,
            ')' => depth = depth.checked_sub(1)?,
            '?' | '*' => _ = plain.pop(),
            '{' => _ = (plain.pop(), rest.find(|skipped| *skipped == '}')),
            _ => {}
        }
        let is_kept = depth == 0 && (character.is_ascii_alphabetic() || "_|".contains(character));
        plain.push(if is_kept { character } else { ' ' });
    }
    let longest = |alternative: &str| {
        let words = alternative
            .split(' ')
            .filter(|word| !IMPLIED.contains(word));
        words.max_by_key(|word| word.len()).map(String::from)
    };
    plain.split('|').map(longest).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_every_match_holds_is_a_clue() {
        for (pattern, expected) in [
            ("^ns::Grid::stepped$", "stepped"),
            ("solve|^main$", "solve main"),
            ("^t_(plugin|hidden)_x", "_x"),
            ("colou?r", "colo"),
            ("meshes{0,2}", "meshe"),
            (r"\bgemm\(double", "gemm"),
            ("relax[a-z]+tion", "relax"),
            ("(?i)solve", ""),
            (r"\x41bcd", ""),
            ("solve|.*", ""),
            ("solve[|]|x", ""),
            ("operator new", ""),
            ("std::basic_string", ""),
        ] {
            assert_eq!(
                super::of(pattern).unwrap_or_default().join(" "),
                expected,
                "{pattern}"
            );
        }
    }
}
