"""The programs with a planted fault, and what `why` must say of each, on a GPU or from a kept recording."""

from .harness import TESTS, line_of

PROGRAMS = TESTS / "gpu/programs/faults"
FAULTS = {
    "slow_loader": ("data loading", "def __getitem__"),
    "item_in_loop": ("blocking sync", "loss.item()"),
    "tiny_kernels": ("launch bound", "row.mul_"),
    "garbage": ("garbage collection", "history.append"),
    "recompiles": ("compilation", "scores = activate"),
    "well_fed": None,
}


def assert_explained(run, name):
    (device,) = run.why()["devices"]
    assert sum(cause["idle_ns"] for cause in device["causes"]) == device["idle_ns"]
    assert device["well_fed"] == (FAULTS[name] is None)
    if FAULTS[name]:
        cause, code = FAULTS[name]
        first = next(it for it in device["causes"] if it["cause"] != "start-up")
        assert (first["cause"], first["line"]) == (cause, line_of(PROGRAMS / f"{name}.py", code))
        assert first["file"].endswith(f"{name}.py")
        assert first["idle_ns"] > device["steady_idle_ns"] / 2
