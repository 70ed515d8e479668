//! Checks the imports between the agent's folders, which the compiler cannot.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const LOWER_LAYERS: [&str; 3] = ["arch", "hook", "core"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Reads a Rust file, or all those in a folder, without comments and unit tests. Each `super::`
/// that leaves the module becomes the full path, for which `depth` counts the folders entered so
/// far.
fn code_of(path: &Path, layer: &str, depth: usize) -> String {
    if path.is_dir() {
        let read =
            |child: PathBuf| code_of(&child, layer, depth + usize::from(stem(&child) != "mod"));
        return children(path).map(read).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    let code: Vec<_> = lines
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect();
    code.join("\n")
        .replace(&"super::".repeat(depth + 2), "crate::")
        .replace(&"super::".repeat(depth + 1), &format!("crate::{layer}::"))
}

/// Maps each module of the lower layers, such as `core::recorder`, to the modules that it names.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let path = Regex::new(r"crate::(\w+|\{)(?:::(\w+|\{[^;]*))?").unwrap();
    let first_word = Regex::new(r"[{,]\s*(\w+)").unwrap();
    let mut imports = BTreeMap::new();
    for layer in LOWER_LAYERS {
        for module in children(&root().join(layer)) {
            let own_name = format!("{layer}::{}", stem(&module));
            let mut named = BTreeSet::new();
            for found in path.captures_iter(&code_of(&module, layer, 0)) {
                let items = format!(",{}", found.get(2).map_or("self", |items| items.as_str()));
                let items = first_word.captures_iter(&items);
                named.extend(items.map(|item| format!("{}::{}", &found[1], &item[1])));
            }
            named.remove(&own_name);
            imports.insert(own_name, named);
        }
    }
    imports
}

#[test]
fn no_lower_layer_names_a_source_or_a_layer_above_it() {
    let imports = imports();
    assert!(imports["core::life_cycle"].contains("core::recorder"));
    for (module, named) in imports {
        let allowed: &[&str] = match module.split_once("::").unwrap().0 {
            "arch" => &["arch::"],
            "hook" => &["hook::", "core::guard"],
            _ => &["arch::", "hook::", "core::"],
        };
        for name in named {
            let is_allowed = allowed.iter().any(|prefix| name.starts_with(prefix));
            assert!(is_allowed, "{module} must not import {name}");
        }
    }
}

#[test]
fn the_modules_of_the_lower_layers_form_no_cycle() {
    let mut left = imports();
    while let Some(leaf) = left
        .iter()
        .find(|(_, named)| !named.iter().any(|name| left.contains_key(name)))
        .map(|(module, _)| module.clone())
    {
        left.remove(&leaf);
    }
    assert!(
        left.is_empty(),
        "these are in a cycle, or import one: {:?}",
        left.keys()
    );
}

#[test]
fn every_folder_of_sources_is_in_the_list() {
    let text = fs::read_to_string(root().join("sources/mod.rs")).unwrap();
    let (_, list) = text.split_once("source::register!").unwrap();
    for folder in children(&root().join("sources")).filter(|path| path.is_dir()) {
        let entry = format!("    {}::", stem(&folder));
        assert!(
            list.split_once("];").unwrap().0.contains(&entry),
            "{folder:?} is not listed"
        );
    }
}
