from support.compat import compat
from support.cuda import nvidia, replay
from support.rocm import rocprofv3

__all__ = ["compat", "nvidia", "replay", "rocprofv3"]
