//! Reads the text files that users write, such as filters and settings, however their editor saved
//! them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a file as text, with `\n` at the end of each line. A byte order mark may say that it is
/// UTF-16.
///
/// Bytes that are not UTF-8 do no harm in a comment, so they only become replacement characters.
/// Pass the words that matter to [`check`].
pub fn read(path: &Path, max_mebibytes: u64) -> io::Result<String> {
    let max_bytes = max_mebibytes << 20;
    let mut bytes = Vec::new();
    let decoded = DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(File::open(path)?);
    decoded.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(io::Error::other(format!("it is over {max_mebibytes} MiB")));
    }
    if bytes.contains(&0) {
        return Err(io::Error::other(
            "it has zero bytes, so it is not text in UTF-8; save it as that",
        ));
    }
    Ok(String::from_utf8_lossy(&bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// Fails for a word or a value that cannot mean what its writer saw in the editor.
pub fn check(text: &str) -> Result<(), String> {
    let is_invisible = |character: &char| {
        matches!(
            character,
            '\u{ad}' | '\u{200b}' | '\u{2060}' | '\u{feff}' | '\u{1a}'
        )
    };
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(format!("{text} is not UTF-8, so save the file as that"));
    }
    match text.chars().find(is_invisible) {
        Some(character) => Err(format!(
            "{text} has the invisible character {}",
            character.escape_unicode()
        )),
        None => Ok(()),
    }
}
