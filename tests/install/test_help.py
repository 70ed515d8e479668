"""What a newcomer meets before the manual."""

import re
import subprocess

from support.harness import lanescope

VERBS = set(re.findall(r"^  ([a-z]+) ", lanescope("--help").stdout, re.MULTILINE)) - {"help"}


def test_each_verb_has_an_example_with_options_that_it_takes():
    assert {"record", "view", "doctor"} < VERBS
    for verb in VERBS:
        text = lanescope(verb, "--help").stdout
        usage, example = re.split(r"Examples?:", text)
        words = re.findall(r"[\w-]+", example)
        assert words[words.index("lanescope") + 1] == verb
        for_the_program = words[words.index("python") :] if "python" in words else []
        assert [
            it for it in words if it.startswith("--") and it not in usage and it not in for_the_program
        ] == []


def test_bash_completes_verbs_options_and_values():
    def complete(*words):
        call = (
            f'COMP_WORDS=("$@"); COMP_CWORD={len(words)}; _lanescope lanescope "{words[-1]}" "${{@: -2:1}}"'
        )
        script = f'{lanescope("completions", "bash").stdout}\n{call}; echo "${{COMPREPLY[@]}}"'
        return set(
            subprocess.check_output(["bash", "-c", script, "-", "lanescope", *words], text=True).split()
        )

    assert {word for word in complete("") if word[0] != "-"} == VERBS | {"help"}
    assert complete("view", "--no") == {"--no-open"}
    assert complete("export", "run", "--format", "p") == {"perfetto", "parquet"}
    assert all("no-open" in lanescope("completions", shell).stdout for shell in ["zsh", "fish"])
