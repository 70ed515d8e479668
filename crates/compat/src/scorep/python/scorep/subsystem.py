"""Kept for the scripts that call it. The launcher sets no backup, since children are measured too."""

import os


def reset_preload() -> None:
    """Puts back the `LD_PRELOAD` that SCOREP_LD_PRELOAD_BACKUP holds, if that is set."""
    backup = os.environ.get("SCOREP_LD_PRELOAD_BACKUP")
    if backup:
        os.environ["LD_PRELOAD"] = backup
    elif backup is not None:
        os.environ.pop("LD_PRELOAD", None)
