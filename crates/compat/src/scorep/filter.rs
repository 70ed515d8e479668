//! Reads a filter file in Score-P's grammar, for `SCOREP_FILTERING_FILE` and `record --filter`.

use std::ffi::CString;
use std::path::Path;

use anyhow::{Result, anyhow};
use lanescope_format::settings::filter::{Filter, Rule};

use crate::text_file;

const MAX_MEBIBYTES: u64 = 64;
const GRAMMAR: &str = "write SCOREP_REGION_NAMES_BEGIN, then INCLUDE or EXCLUDE with patterns, then \
                       SCOREP_REGION_NAMES_END; or the same with FILE for REGION";

pub fn read(path: &Path) -> Result<Filter> {
    let name = path.display();
    let text = text_file::read(path, MAX_MEBIBYTES).map_err(|cause| {
        anyhow!(
            "cannot read the filter {name}: {cause}\n  fix: give the path of a text file that you may read"
        )
    })?;
    parse(&text).map_err(|(line, problem)| anyhow!("{name}:{line}: {problem}\n  fix: {GRAMMAR}"))
}

/// Parses a filter. An error comes with the number of its line.
fn parse(text: &str) -> Result<Filter, (usize, String)> {
    let mut parser = Parser::default();
    for (number, line) in (1..).zip(text.lines()) {
        words(line)
            .and_then(|words| words.into_iter().try_for_each(|word| parser.take(word)))
            .map_err(|problem| (number, problem))?;
    }
    Ok(parser.filter)
}

/// Splits a line into words, up to any comment. Backslashes are kept, since they escape the same
/// characters in a pattern.
fn words(line: &str) -> Result<Vec<CString>, String> {
    let mut words = vec![String::new()];
    let mut characters = line.chars();
    while let Some((character, word)) = characters.next().zip(words.last_mut()) {
        match character {
            '#' => break,
            '\\' => word.extend([
                character,
                characters.next().ok_or("the line ends with a backslash")?,
            ]),
            _ if character.is_whitespace() => words.push(String::new()),
            _ => word.push(character),
        }
    }
    let checked = |word: String| {
        text_file::check(&word)?;
        CString::new(word).map_err(|_| "this is not text".into())
    };
    words
        .into_iter()
        .filter(|word| !word.is_empty())
        .map(checked)
        .collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Files,
    Regions,
}

#[derive(Default)]
struct Parser {
    filter: Filter,
    block: Option<Block>,
    includes: Option<bool>,
    is_mangled: bool,
}

impl Parser {
    fn take(&mut self, word: CString) -> Result<(), String> {
        let text = word.to_string_lossy();
        let bound = |end| match text.strip_suffix(end)? {
            "SCOREP_FILE_NAMES" => Some(Block::Files),
            "SCOREP_REGION_NAMES" => Some(Block::Regions),
            _ => None,
        };
        match (&*text, self.block, self.includes) {
            (_, None, _) if bound("_BEGIN").is_some() => self.block = bound("_BEGIN"),
            (_, Some(_), _) if bound("_BEGIN").is_some() => {
                return Err(format!("{text} is inside another block"));
            }
            (_, Some(_), _) if bound("_END") == self.block => {
                self.block = None;
                self.includes = None;
            }
            _ if bound("_END").is_some() => {
                return Err(format!("{text} ends a block that has not begun"));
            }
            (_, None, _) => return Err(format!("{text} is outside any block")),
            ("INCLUDE" | "EXCLUDE", ..) => {
                self.includes = Some(text == "INCLUDE");
                self.is_mangled = false;
            }
            (_, _, None) => return Err(format!("{text} comes before any INCLUDE or EXCLUDE")),
            ("MANGLED" | "DEMANGLED", Some(Block::Files), _) => {
                return Err(format!("{text} is not for files"));
            }
            ("MANGLED" | "DEMANGLED", ..) => self.is_mangled = text == "MANGLED",
            (_, Some(block), Some(includes)) => {
                let rules = if block == Block::Files {
                    &mut self.filter.files
                } else {
                    &mut self.filter.regions
                };
                rules.push(Rule {
                    includes,
                    is_mangled: self.is_mangled && block == Block::Regions,
                    pattern: word,
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_span_lines_and_blocks_accumulate() {
        let text = "SCOREP_REGION_NAMES_BEGIN EXCLUDE a\\ b\\#c # d\r\n\tMANGLED _Z* INCLUDE\n e SCOREP_REGION_NAMES_END\n\
                     SCOREP_FILE_NAMES_BEGIN SCOREP_FILE_NAMES_END SCOREP_REGION_NAMES_BEGIN EXCLUDE f";
        let rules = parse(text).unwrap().regions;
        let rules: Vec<_> = rules
            .iter()
            .map(|rule| {
                (
                    rule.includes,
                    rule.pattern.to_str().unwrap(),
                    rule.is_mangled,
                )
            })
            .collect();
        assert_eq!(
            rules,
            [
                (false, r"a\ b\#c", false),
                (false, "_Z*", true),
                (true, "e", false),
                (false, "f", false)
            ]
        );
    }
}
