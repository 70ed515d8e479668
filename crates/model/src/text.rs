//! Turns a program's bytes into text.

use std::fmt::Write;

/// UTF-8 as it is, and any other byte as `\xNN`.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Converts bytes as [`from_bytes`] does, but returns `None` if there are none.
pub fn unless_empty<T: From<String>>(bytes: &[u8]) -> Option<T> {
    (!bytes.is_empty()).then(|| from_bytes(bytes).into())
}

/// Spells out control characters, and those that turn the direction of text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.extend(character.escape_default())
            }
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Joins words into a line that a shell would split into the same words.
///
/// This is the text of the `command` column, so it must not change. `shlex` would also quote words
/// such as `--lr=0.1`, and is free to choose other quotes in each release.
pub fn command_line<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> String {
    let is_plain =
        |character: char| character.is_alphanumeric() || "_-+=/.,:@%".contains(character);
    let quote = |word: String| {
        if !word.is_empty() && word.chars().all(is_plain) {
            word
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words
        .into_iter()
        .map(from_bytes)
        .map(quote)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Whether a spreadsheet would run it. Our CSV files put an apostrophe before such text.
pub fn is_formula(text: &str) -> bool {
    text.starts_with(['=', '+', '-', '@', '\t', '\r'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_bytes_are_spelled_out() {
        assert_eq!(from_bytes(b"caf\xc3\xa9 \xff\xc3"), r"café \xff\xc3");
    }

    #[test]
    fn commands_can_be_pasted_into_a_shell() {
        assert_eq!(
            command_line([&b"sh"[..], b"-c", b"echo 'a'", b""]),
            r"sh -c 'echo '\''a'\''' ''"
        );
    }
}
