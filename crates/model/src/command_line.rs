//! A process's command, both as the list of words that it was started with and as one line of text.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::text;

/// A program and its arguments. It derefs to the text that tables and reports show.
///
/// Some traces give a process a list of words, and others only a line. Whichever is given is kept
/// as it is, and the other is derived from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandLine {
    text: String,
    /// There is always at least one word, though it may be empty.
    words: Vec<String>,
}

impl CommandLine {
    pub fn from_words<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let words: Vec<_> = words.into_iter().map(text::from_bytes).collect();
        Self::new(
            text::command_line(words.iter().map(String::as_bytes)),
            words,
        )
    }

    fn new(text: String, mut words: Vec<String>) -> Self {
        if words.is_empty() {
            words.push(String::new());
        }
        Self { text, words }
    }

    /// The program, and then its arguments.
    pub fn words(&self) -> &[String] {
        &self.words
    }

    /// The program as it was named, which may be a path.
    pub fn program(&self) -> &str {
        &self.words[0]
    }
}

/// Splits a line as a shell would. Another tool's name for a process may be no valid command, as in
/// `Ada's job`, and is then split at its spaces.
impl From<String> for CommandLine {
    fn from(text: String) -> Self {
        let at_spaces = || text.split_whitespace().map(String::from).collect();
        let words = shlex::split(&text).unwrap_or_else(at_spaces);
        Self::new(text, words)
    }
}

impl From<&str> for CommandLine {
    fn from(text: &str) -> Self {
        String::from(text).into()
    }
}

impl Default for CommandLine {
    fn default() -> Self {
        Self::new(String::new(), Vec::new())
    }
}

impl Deref for CommandLine {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

/// JSON has the text, as the tables do. Binary formats, such as the cache's, keep the words too.
impl Serialize for CommandLine {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.text.serialize(serializer)
        } else {
            (&self.text, &self.words).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer).map(Self::from)
        } else {
            Deserialize::deserialize(deserializer).map(|(text, words)| Self::new(text, words))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_of_a_command_gives_its_words_back() {
        let words = [
            "sh",
            "-c",
            r#"echo 'a b' "$x" \n"#,
            "#1",
            "--lr=0.1",
            "é\n",
            "",
        ];
        let command = CommandLine::from_words(words.map(str::as_bytes));
        assert_eq!(command.words(), words);
        let json = serde_json::to_value(&command).unwrap();
        assert_eq!(json, *command);
        assert_eq!(
            serde_json::from_value::<CommandLine>(json).unwrap(),
            command
        );
    }

    #[test]
    fn any_name_has_a_program() {
        for (text, program) in [("Ada's job", "Ada's"), ("'my app' 1", "my app"), ("", "")] {
            let command = CommandLine::from(text);
            assert_eq!((&*command, command.program()), (text, program));
        }
    }
}
