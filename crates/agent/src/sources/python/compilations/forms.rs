//! Describes an argument by its *form*: all that a compiler specialises on, and none of its data.
//!
//! An array's form is its element type and shape. A constant's is its type and a hash, which is
//! keyed anew in each process so that no value can be guessed from it. Only arrays of known classes
//! are asked for attributes, so that an argument's own `__getattr__` never runs.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use lanescope_knowledge::compilers::{ARRAY_CLASSES, VALUE_MARK};

use super::objects::Held;

/// A container that holds more than this, at all depths together, is given as one form.
const MAX_PARTS: usize = 24;
const MAX_DEPTH: usize = 8;
/// How many objects are looked at for one argument. Changes among further ones are not seen.
const MAX_OBJECTS: usize = 20_000;
/// A key that is longer than this is more likely to be data than the name of a field.
const MAX_KEY_BYTES: usize = 40;
const SCALARS: [&str; 6] = ["bool", "bytes", "complex", "float", "int", "str"];

/// Says which of the objects in an argument the compiler takes as constants.
#[derive(Clone, Copy)]
pub enum Constant {
    None,
    Scalars,
    All,
}

/// An argument or a part of one, such as `batch['ids']`, and its form.
#[derive(Hash)]
pub struct Part {
    pub name: String,
    pub form: String,
}

pub struct Describer {
    pub constant: Constant,
    /// Whether an array's form has its sizes, or only the number of its dimensions.
    pub has_sizes: bool,
}

fn short_hash(value: impl std::hash::Hash) -> String {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    format!("{:06x}", KEY.hash_one(value) >> 40)
}

fn without_module(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl Describer {
    /// Returns the form of the argument, and then those of its parts.
    pub fn describe(&self, name: String, argument: &Held) -> Vec<Part> {
        let mut parts = Vec::new();
        self.add(name, argument, 0, &mut parts);
        if parts.len() > MAX_PARTS {
            let contents = short_hash(parts.split_off(1));
            parts[0].form += &format!(" (contents {contents})");
        }
        parts
    }

    fn add(&self, name: String, object: &Held, depth: usize, parts: &mut Vec<Part>) {
        let class = object.class_name();
        let Some(children) = children_of(object).filter(|_| depth < MAX_DEPTH) else {
            let form = (self.array_form(object))
                .or_else(|| self.constant_form(object, &class))
                .unwrap_or_else(|| without_module(&class).into());
            return parts.push(Part { name, form });
        };
        parts.push(Part {
            name: name.clone(),
            form: format!("{} of {}", without_module(&class), children.len()),
        });
        for (suffix, child) in children {
            if parts.len() < MAX_OBJECTS {
                self.add(format!("{name}{suffix}"), &child, depth + 1, parts);
            }
        }
    }

    fn array_form(&self, object: &Held) -> Option<String> {
        let lineage = object.lineage();
        let (_, path) = ARRAY_CLASSES
            .iter()
            .find(|(known, _)| lineage.iter().any(|class| class.ends_with(known)))?;
        let array = object.clone().follow(path)?;
        let dtype = array.attribute(c"dtype")?;
        // NumPy spells its types in Python, but the class of their scalars has the same name.
        let element = match dtype.attribute(c"type") {
            Some(scalar) => scalar.attribute(c"__name__")?.text()?,
            // `PyObject_Str` would run the handlers of pending signals.
            None => dtype.call_method(c"__repr__", 0)?.text()?,
        };
        let shape = array.attribute(c"shape")?;
        let sizes = shape.elements()?.map(|size| match size.integer() {
            Some(size) if self.has_sizes => size.to_string(),
            _ => ":".into(),
        });
        let sizes = Vec::from_iter(sizes).join(",");
        Some(format!("{}[{sizes}]", without_module(&element)))
    }

    fn constant_form(&self, object: &Held, class: &str) -> Option<String> {
        let is_hashed_in_c = || {
            let method = object.class()?.attribute(c"__hash__")?;
            Some(method.class_name() == "wrapper_descriptor")
        };
        let is_constant = match self.constant {
            Constant::None => false,
            Constant::Scalars => SCALARS.contains(&class),
            Constant::All => class != "NoneType" && is_hashed_in_c()?,
        };
        let hash = short_hash(is_constant.then(|| object.hash())??);
        Some(format!("{}{VALUE_MARK}{hash}", without_module(class)))
    }
}

/// Returns the contents of a list, a tuple, a dictionary or a dataclass, each with the text that
/// selects it.
fn children_of<'a>(object: &Held<'a>) -> Option<Vec<(String, Held<'a>)>> {
    let field_name = |key: &Held| {
        key.text().filter(|key| {
            let is_word = key
                .chars()
                .all(|letter| letter.is_alphanumeric() || letter == '_');
            is_word && key.len() <= MAX_KEY_BYTES
        })
    };
    if let Some(elements) = object.elements() {
        let indexed = elements.take(MAX_OBJECTS).enumerate();
        return Some(Vec::from_iter(
            indexed.map(|(index, element)| (format!("[{index}]"), element)),
        ));
    }
    if let Some(entries) = object.entries() {
        let entries = entries.take(MAX_OBJECTS).enumerate();
        return Some(Vec::from_iter(entries.map(
            |(index, (key, value))| match field_name(&key) {
                Some(key) => (format!("['{key}']"), value),
                None => (format!("[key {index}]"), value),
            },
        )));
    }
    object.class()?.attribute(c"__dataclass_fields__")?;
    let fields = object.fields()?;
    let named = |(key, value)| Some((format!(".{}", field_name(&key)?), value));
    Some(fields.entries()?.filter_map(named).collect())
}
