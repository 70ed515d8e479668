//! The page, as one document that loads nothing else. Its modules are served as they are written.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::{Map, json};

macro_rules! modules {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../page/", $name, ".js")))),*] };
}

const MODULES: &[(&str, &str)] = &modules!(
    "colours" "details" "diff" "dom" "flame" "gestures" "lanes" "main" "overview" "paint" "range" "server" "snapshot" "sql"
    "state" "table" "tables" "timeline" "timeline_view" "trust" "units"
);

/// Should a name from a trace ever be taken for markup, this policy keeps it from loading or
/// sending anything.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'";
const UNSAFE_IN_URL: &AsciiSet = &CONTROLS.add(b'%').add(b'#').add(b' ').add(b'?');

/// Returns the HTML. With a `snapshot`, which is JSON, the page needs no server.
pub fn render(snapshot: Option<&str>) -> String {
    // A module in a data URL has no folder for its imports to be relative to.
    let imports = MODULES.iter().map(|(name, source)| {
        let source = source.replace("from \"./", "from \"lanescope/");
        let url = format!(
            "data:text/javascript;charset=utf-8,{}",
            utf8_percent_encode(&source, UNSAFE_IN_URL)
        );
        (format!("lanescope/{name}.js"), url.into())
    });
    // In JSON a `<` can only be within a string, where its escape means the same and cannot end the
    // element.
    let inert = |json: &str| json.replace('<', "\\u003c");
    format!(
        include_str!("../page/index.html"),
        policy = format_args!(
            "{POLICY}; connect-src {}",
            if snapshot.is_some() {
                "'none'"
            } else {
                "'self'"
            }
        ),
        style = include_str!("../page/style.css"),
        imports = inert(&json!({"imports": Map::from_iter(imports)}).to_string()),
        snapshot = inert(snapshot.unwrap_or("null")),
    )
}
