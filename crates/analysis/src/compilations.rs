//! Finds what a just-in-time compiler compiled, and which argument made it compile again.
//!
//! The span of a compilation has the *form* of each argument, such as `float32[512,1024]`. Each
//! compilation of a function is compared with the one before it in the same process, and the
//! argument whose form differs most often is the likely cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use lanescope_knowledge::compilers as keys;
use lanescope_knowledge::functions::KnownFunction;
use lanescope_model::table::Arguments;
use lanescope_model::{Batch, Detail, Process, SiteCache, Span, SpanKind, arguments};
use serde::Serialize;

use crate::Result;
use crate::fold::Fold;

/// Past this many functions, the one that has taken the least time is forgotten.
const MAX_FUNCTIONS: usize = 512;
/// Past this many arguments of one function, further ones are not followed.
const MAX_ARGUMENTS: usize = 384;
/// A name or a form is cut to this many characters.
const MAX_TEXT_CHARS: usize = 200;
const FORMS_KEPT: usize = 3;

/// A function that was compiled, with its compilations in all processes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Compiled {
    pub name: String,
    /// The file and the line of the function's definition.
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Whether the function is a library's, as one of JAX's own operations is.
    pub is_library: bool,
    /// The compiler, as its users call it: `jax.jit`, for example.
    pub feature: Option<&'static str>,
    pub count: u64,
    /// How many of the compilations came after another of the same function in the same process.
    pub repeats: u64,
    pub time_ns: i64,
    pub first_start_ns: i64,
    pub last_end_ns: i64,
    /// The user's line behind the latest compilation.
    pub call_file: Option<String>,
    pub call_line: Option<u32>,
    /// It is `None` if no argument changed. If there are repeats, the function was then defined
    /// anew, or depends on something else that changed, such as a global.
    pub changing: Option<ChangingArgument>,
}

/// The argument of a function whose form changed most often.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ChangingArgument {
    /// The argument or the part of it, such as `x` or `batch['ids']`.
    pub name: String,
    /// How many compilations had another form than the one before.
    pub changes: u64,
    /// The argument's first few different forms.
    pub forms: Vec<String>,
    /// Whether it had further forms.
    pub has_more_forms: bool,
    /// Whether it is a constant whose value changed, and not its type or shape.
    pub is_value: bool,
}

impl fmt::Display for ChangingArgument {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let more = if self.has_more_forms {
            " and others"
        } else {
            ""
        };
        write!(
            formatter,
            "`{}`: {}{more}",
            self.name,
            self.forms.join(", ")
        )
    }
}

impl ChangingArgument {
    fn add_form(&mut self, form: &str) {
        if self.forms.iter().any(|known| known == form) {
            return;
        }
        if self.forms.len() < FORMS_KEPT {
            self.forms.push(form.into());
        } else {
            self.has_more_forms = true;
        }
        let constant_type = |form: &String| Some(form.split_once(keys::VALUE_MARK)?.0.to_owned());
        let mut types = self.forms.iter().map(constant_type);
        let first = types.next().flatten();
        self.is_value = first.is_some() && types.all(|other| other == first);
    }
}

/// Tells one compiled function from another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    name: String,
    file: Option<String>,
    line: Option<u32>,
}

struct History {
    /// The function's figures, with no `changing` yet.
    compiled: Compiled,
    arguments: BTreeMap<String, ChangingArgument>,
    /// The form of each argument in the latest compilation.
    latest_forms: BTreeMap<String, String>,
}

/// The fold that collects the compilations of a trace. It leaves each batch as it is.
#[derive(Default)]
pub struct Compilations {
    functions: BTreeMap<Identity, History>,
}

/// What [`Compilations`] keeps of one process.
#[derive(Default)]
pub struct InProcess {
    compilations: Compilations,
    features: SiteCache<Option<&'static str>>,
}

fn arguments_of(batch: &Batch, span: &Span) -> Option<Arguments> {
    let number = span.arguments.filter(|_| span.kind == SpanKind::Python)?;
    Some(arguments::to_json(
        batch.arguments.get(number.get() as usize - 1)?,
    ))
}

fn cut(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// Returns the name of the function that a span compiled, if it is the span of a compilation.
pub fn compiled_name(batch: &Batch, span: &Span) -> Option<String> {
    arguments_of(batch, span)?
        .get(keys::NAME_KEY)?
        .as_str()
        .map(cut)
}

impl History {
    /// Reads one compilation.
    fn of(batch: &Batch, span: &Span, feature: &'static str) -> Option<Self> {
        let arguments = arguments_of(batch, span)?;
        let line = arguments.get(keys::LINE_KEY).and_then(|line| line.as_u64());
        let file = arguments.get(keys::FILE_KEY).and_then(|file| file.as_str());
        let call = match span.detail {
            Detail::Caller(site) => Some(&batch.sites[site]),
            _ => None,
        };
        let compiled = Compiled {
            name: cut(arguments.get(keys::NAME_KEY)?.as_str()?),
            file: file.map(Into::into),
            line: line.and_then(|line| line.try_into().ok()),
            is_library: arguments.contains_key(keys::IN_LIBRARY_KEY),
            feature: Some(feature),
            count: 1,
            repeats: 0,
            time_ns: span.duration_ns(),
            first_start_ns: span.start_ns,
            last_end_ns: span.end_ns,
            call_file: call.and_then(|call| call.file.as_deref()).map(Into::into),
            call_line: call.and_then(|call| call.line),
            changing: None,
        };
        let forms = arguments.iter().filter_map(|(key, form)| {
            Some((
                cut(key.strip_prefix(keys::ARGUMENT_PREFIX)?),
                cut(form.as_str()?),
            ))
        });
        let latest_forms: BTreeMap<_, _> = forms.take(MAX_ARGUMENTS).collect();
        let first_seen = |(name, form): (&String, &String)| {
            let mut argument = ChangingArgument {
                name: name.clone(),
                ..ChangingArgument::default()
            };
            argument.add_form(form);
            (name.clone(), argument)
        };
        Some(Self {
            compiled,
            arguments: latest_forms.iter().map(first_seen).collect(),
            latest_forms,
        })
    }

    fn identity(&self) -> Identity {
        Identity {
            name: self.compiled.name.clone(),
            file: self.compiled.file.clone(),
            line: self.compiled.line,
        }
    }

    /// Counts what differs between this compilation and the one before it in its process. A part
    /// that comes or goes is left to its container, whose form has its length.
    fn compare_with(&mut self, earlier: &Self) {
        self.compiled.repeats = 1;
        for (name, argument) in &mut self.arguments {
            let before = earlier.latest_forms.get(name);
            let has_changed = before.is_some() && before != self.latest_forms.get(name);
            argument.changes = has_changed.into();
        }
    }

    fn absorb(&mut self, other: Self) {
        let sum = &mut self.compiled;
        let more = other.compiled;
        sum.count += more.count;
        sum.repeats += more.repeats;
        sum.time_ns = sum.time_ns.saturating_add(more.time_ns);
        let is_earlier = more.first_start_ns < sum.first_start_ns;
        sum.first_start_ns = sum.first_start_ns.min(more.first_start_ns);
        if more.last_end_ns >= sum.last_end_ns {
            sum.last_end_ns = more.last_end_ns;
            sum.call_file = more.call_file;
            sum.call_line = more.call_line;
        }
        self.latest_forms = other.latest_forms;
        for (name, mut later) in other.arguments {
            let has_room = self.arguments.len() < MAX_ARGUMENTS;
            match self.arguments.get_mut(&name) {
                Some(argument) => {
                    // Processes end in any order, and the forms are those of the first to compile.
                    if is_earlier {
                        std::mem::swap(argument, &mut later);
                    }
                    argument.changes += later.changes;
                    argument.has_more_forms |= later.has_more_forms;
                    later.forms.iter().for_each(|form| argument.add_form(form));
                }
                None if has_room => _ = self.arguments.insert(name, later),
                None => {}
            }
        }
    }
}

impl Compilations {
    fn absorb(&mut self, history: History) {
        if let Some(known) = self.functions.get_mut(&history.identity()) {
            return known.absorb(history);
        }
        if self.functions.len() == MAX_FUNCTIONS {
            let least = self
                .functions
                .values()
                .min_by_key(|known| known.compiled.time_ns);
            least
                .map(History::identity)
                .and_then(|identity| self.functions.remove(&identity));
        }
        self.functions.insert(history.identity(), history);
    }

    /// Returns the functions, first the one that took the longest to compile.
    ///
    /// Where a shape and a constant change equally often the shape is blamed, since a compiler may
    /// stop specialising on a number that it has seen change.
    pub fn finish(self) -> Vec<Compiled> {
        let conclude = |history: History| {
            let changed = history
                .arguments
                .into_values()
                .filter(|argument| argument.changes > 0);
            Compiled {
                changing: changed
                    .min_by_key(|argument| (Reverse(argument.changes), argument.is_value)),
                ..history.compiled
            }
        };
        let mut functions: Vec<_> = self.functions.into_values().map(conclude).collect();
        functions.sort_by_key(|compiled| Reverse(compiled.time_ns));
        functions
    }
}

impl Fold for Compilations {
    type InProcess = InProcess;

    fn add(&mut self, state: &mut InProcess, batch: &mut Batch) -> Result<()> {
        if batch.arguments.is_empty() {
            return Ok(());
        }
        for span in batch.spans.iter().filter(|span| span.arguments.is_some()) {
            let feature = state.features.get(&batch.sites, span.site, |site| {
                KnownFunction::find_feature(site.file.as_ref()?.as_bytes(), site.name.as_bytes())?
                    .feature
            });
            if let Some(mut history) = feature.and_then(|feature| History::of(batch, span, feature))
            {
                if let Some(earlier) = state.compilations.functions.get(&history.identity()) {
                    history.compare_with(earlier);
                }
                state.compilations.absorb(history);
            }
        }
        Ok(())
    }

    fn end_process(&mut self, state: InProcess, _: &Process) -> Result<()> {
        self.merge(state.compilations);
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        for history in other.functions.into_values() {
            self.absorb(history);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use lanescope_format::record::arguments::{Item, Role};
    use lanescope_model::Site;

    use super::*;

    /// Folds one process that compiles `update` once for each list of arguments and their forms.
    fn add_process(fold: &mut Compilations, compilations: &[&[(&str, &str)]]) {
        let mut batch = Batch::default();
        let site = batch.sites.add(Site {
            file: Some("/site-packages/jax/_src/compiler.py".into()),
            ..Site::named("compile_or_get_cached")
        });
        for (number, forms) in (1..).zip(compilations) {
            let keyed = forms
                .iter()
                .map(|(name, form)| (format!("argument {name}"), *form));
            let entries = keyed.chain([("compiled".into(), "update")]);
            let items = entries.flat_map(|(key, text)| {
                [
                    Item::Label(Role::Own, key[..].into()).to_vec(),
                    Item::Text(text.into()).to_vec(),
                ]
            });
            batch.arguments.push(items.flatten().collect());
            batch.spans.push(Span {
                tid: 1,
                kind: SpanKind::Python,
                site,
                location: site,
                start_ns: i64::from(number) * 100,
                end_ns: i64::from(number) * 100 + 10,
                self_ns: 10,
                depth: 0,
                detail: Detail::None,
                arguments: NonZeroU32::new(number),
                unfinished: false,
                recursive: false,
                detached: false,
                misnested: false,
                task: None,
            });
        }
        let mut state = InProcess::default();
        fold.add(&mut state, &mut batch).unwrap();
        fold.end_process(state, &Process::default()).unwrap();
    }

    #[test]
    fn the_argument_that_changes_most_is_blamed_and_a_shape_wins_a_tie() {
        let mut fold = Compilations::default();
        add_process(
            &mut fold,
            &[
                &[("n", "int #1"), ("w", "int8[4]"), ("x", "float32[1]")],
                &[("n", "int #2"), ("w", "int8[5]"), ("x", "float32[2]")],
                &[("n", "int #3"), ("w", "int8[5]"), ("x", "float32[3]")],
                &[("n", "int #4"), ("w", "int8[5]"), ("x", "float32[4]")],
            ],
        );
        let [update] = &fold.finish()[..] else {
            panic!("one function")
        };
        assert_eq!((update.count, update.repeats, update.time_ns), (4, 3, 40));
        assert_eq!(update.feature, Some("jax.jit"));
        let changing = update.changing.as_ref().unwrap();
        assert_eq!((changing.changes, changing.is_value), (3, false));
        assert_eq!(
            changing.to_string(),
            "`x`: float32[1], float32[2], float32[3] and others"
        );
    }

    #[test]
    fn a_constant_that_changes_is_known_for_one() {
        let mut fold = Compilations::default();
        add_process(&mut fold, &[&[("n", "int #1")], &[("n", "int #2")]]);
        assert!(fold.finish()[0].changing.as_ref().unwrap().is_value);
    }

    #[test]
    fn processes_that_each_compile_once_repeat_nothing() {
        let mut fold = Compilations::default();
        add_process(&mut fold, &[&[("n", "int #1")]]);
        add_process(&mut fold, &[&[("n", "int #2")]]);
        let update = &fold.finish()[0];
        assert_eq!(
            (update.count, update.repeats, &update.changing),
            (2, 0, &None)
        );
    }
}
