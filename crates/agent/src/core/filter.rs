//! Says which functions and markers the user's filter keeps.

use std::ffi::{CStr, CString};
use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::settings::filter::{self, Filter, Rule};
use lanescope_sys::stack_text::StackText;
use rustc_hash::FxBuildHasher;

use crate::core::recorder;
use crate::core::session::Session;

static FILTER: OnceLock<Filter> = OnceLock::new();

pub fn load(session: &Session) {
    if session.settings.options.filtered {
        let bytes = std::fs::read(session.settings.run_folder.join(filter::FILE_NAME));
        match bytes.ok().and_then(|bytes| Filter::decode(&bytes)) {
            Some(filter) => _ = FILTER.set(filter),
            None => recorder::report_loss(
                LossCode::OptionIgnored,
                "the filter could not be read, so all was recorded",
                "leave the run's files in place",
            ),
        }
    }
}

pub fn is_set() -> bool {
    FILTER.get().is_some()
}

/// Joins `parts` into a C string for `work`. It uses no heap unless the text is very long, since
/// markers may come from signal handlers.
fn with_c_text<T: Default>(parts: &[&[u8]], work: impl FnOnce(&CStr) -> T) -> T {
    match StackText::<512>::of(parts).as_c_str() {
        Some(text) => work(text),
        None => CString::new(parts.concat())
            .map(|text| work(&text))
            .unwrap_or_default(),
    }
}

/// Returns the index of the last rule that matches the text.
fn last_match(rules: &[Rule], parts: &[&[u8]]) -> Option<usize> {
    last_match_among(rules, parts, |_| true)
}

fn last_match_among(
    rules: &[Rule],
    parts: &[&[u8]],
    applies: impl Fn(&Rule) -> bool,
) -> Option<usize> {
    // SAFETY: the pattern and the text are both C strings.
    let matches = |rule: &Rule, text: &CStr| unsafe {
        libc::fnmatch(rule.pattern.as_ptr(), text.as_ptr(), 0) == 0
    };
    with_c_text(parts, |text| {
        rules
            .iter()
            .rposition(|rule| applies(rule) && matches(rule, text))
    })
}

/// A name that is given in parts, so that nothing need be allocated to join them.
type Name<'a> = &'a [&'a [u8]];

/// Decides whether a function or a marker is recorded.
///
/// The filter has three lists of rules: for files, for regions, and patterns, which apply to both.
/// In each list the last rule that matches decides, and all three must agree to keep. What no rule
/// matches is kept, except that if the first pattern includes, functions that match no pattern are
/// left out.
///
/// A rule may match any of the `names`. A rule for mangled names sees the `symbol` instead, if
/// there is one. A pattern may also match the `alias`.
fn keeps(
    filter: &Filter,
    names: &[Name],
    alias: Name,
    file: &[u8],
    symbol: Option<Name>,
    is_function: bool,
) -> bool {
    let by_file = |rules| last_match(rules, &[file]).filter(|_| !file.is_empty());
    let by_name = |rules| {
        let is_for_symbol = |rule: &Rule| rule.is_mangled && symbol.is_some();
        let by_symbol = symbol.and_then(|symbol| last_match_among(rules, symbol, is_for_symbol));
        names
            .iter()
            .filter_map(|name| last_match_among(rules, name, |rule| !is_for_symbol(rule)))
            .chain(by_symbol)
            .max()
    };
    let by_alias = |rules| last_match(rules, alias).filter(|_| !alias.is_empty());
    let verdict = |rules: &[Rule], place: Option<usize>| place.map(|place| rules[place].includes);
    let Filter {
        files,
        regions,
        patterns,
    } = filter;
    let wants_only_some = is_function && patterns.first().is_some_and(|rule| rule.includes);
    verdict(files, by_file(files)).unwrap_or(true)
        && verdict(regions, by_name(regions)).unwrap_or(true)
        && verdict(
            patterns,
            by_name(patterns)
                .max(by_alias(patterns))
                .max(by_file(patterns)),
        )
        .unwrap_or(!wants_only_some)
}

pub fn keeps_function(names: &[Name], alias: Name, file: &[u8]) -> bool {
    FILTER
        .get()
        .is_none_or(|filter| keeps(filter, names, alias, file, None, true))
}

/// Decides for a native function by its symbol alone, since its file is not known until the run
/// ends.
pub fn keeps_native(symbol: &[u8]) -> bool {
    FILTER.get().is_none_or(|filter| {
        let text = String::from_utf8_lossy(symbol);
        let spellings = lanescope_symbols::spellings(&text);
        let [whole, bare] = [spellings.first(), spellings.last()]
            .map(|name| name.map_or(symbol, |name| name.as_bytes()));
        keeps(
            filter,
            &[&[whole], &[bare]],
            &[symbol],
            &[],
            Some(&[symbol]),
            true,
        )
    })
}

/// Decides for a marker. Rules see its name both by itself and after `prefix`.
#[inline]
pub fn keeps_marker(prefix: &[u8], name: &[u8], file: &[u8]) -> bool {
    // Matching is slow and markers repeat, so verdicts are cached. An entry holds the marker's
    // hash, and in its two low bits 1 for dropped or 2 for kept.
    static VERDICTS: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];
    FILTER.get().is_none_or(|filter| {
        let key = FxBuildHasher.hash_one((prefix, name, file)) << 2;
        let entry = &VERDICTS[(key >> 52) as usize];
        match entry.load(Relaxed) ^ key {
            known @ (1 | 2) => known == 2,
            _ => {
                let is_kept = keeps(filter, &[&[name], &[prefix, name]], &[], file, None, false);
                entry.store(key | (1 + u64::from(is_kept)), Relaxed);
                is_kept
            }
        }
    })
}
