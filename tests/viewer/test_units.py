"""The page formats numbers as the command line does. The model's own test reads the same cases."""

import json
import subprocess

from support.harness import ROOT
from support.tiers import needs

FORMAT_EACH = """
const [source, cases] = process.argv.slice(1);
const units = await import(`data:text/javascript,${encodeURIComponent(source)}`);
const format = ([name, values]) => [name, values, units[name](...values)];
console.log(JSON.stringify(JSON.parse(cases).map(format)));
"""


def test_the_page_formats_the_shared_cases():
    needs("Node.js")
    source = (ROOT / "crates/viewer/page/units.js").read_text()
    cases = (ROOT / "crates/model/src/units_cases.json").read_text()
    found = subprocess.check_output(["node", "--input-type=module", "--eval", FORMAT_EACH, source, cases])
    assert json.loads(found) == json.loads(cases)
