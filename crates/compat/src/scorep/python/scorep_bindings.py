"""The older interface of Score-P's Python bindings, under its top-level name."""

from scorep.scorep_bindings import *  # noqa: F403
