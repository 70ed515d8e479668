//! Makes valid JSON of what tracers write with `printf`: `inf` and `NaN`, and strings with control
//! characters, lone backslashes or bytes that are not UTF-8.

use std::fmt::Write;

pub fn mended(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    let mut in_string = false;
    for chunk in bytes.utf8_chunks() {
        let mut rest = chunk.valid();
        while let Some(first) = rest.chars().next() {
            let mut len = first.len_utf8();
            match first {
                '\\' if in_string => match escape_len(rest) {
                    Some(escape_len) => {
                        len = escape_len;
                        text.push_str(&rest[..len]);
                    }
                    None => text.push_str(r"\\"),
                },
                '\0'..' ' if in_string => _ = write!(text, r"\u{:04x}", u32::from(first)),
                _ if !in_string && let Some(word_len) = non_finite_len(rest) => {
                    len = word_len;
                    text.push_str("null");
                }
                _ => {
                    in_string ^= first == '"';
                    text.push(first);
                }
            }
            rest = &rest[len..];
        }
        for byte in chunk.invalid() {
            let _ = write!(text, r"\\x{byte:02x}");
        }
    }
    text
}

fn escape_len(text: &str) -> Option<usize> {
    match text.as_bytes().get(1)? {
        b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't' => Some(2),
        b'u' => text
            .get(2..6)?
            .bytes()
            .all(|digit| digit.is_ascii_hexdigit())
            .then_some(6),
        _ => None,
    }
}

fn non_finite_len(text: &str) -> Option<usize> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let word = ["infinity", "inf", "nan"].into_iter().find(|word| {
        unsigned
            .get(..word.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(word))
    })?;
    Some(text.len() - unsigned.len() + word.len())
}
