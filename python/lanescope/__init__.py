"""Name the parts of a program in its lanescope trace.

With no recording under way every function here does nothing, so the calls can stay in.
"""

from ._markers import counter, is_recording, mark, pause, region, resume

__all__ = ["counter", "is_recording", "mark", "pause", "region", "resume"]
