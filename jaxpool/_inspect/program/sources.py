"""Which line of the user's code made an equation."""

import functools
import itertools
import os
import sys
import sysconfig
from typing import Any

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "jaxtyping", "keras", "jaxpool")


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    # A library whose file is on the stack has been imported.
    folders = (
        folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    if file.startswith(("<frozen", *(folder + os.sep for folder in folders))):
        return True
    return file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file


def _frames_in_this_trace(traceback: Any) -> list[Any]:
    """Traces are cached, so the frames outside one may be those of an earlier call."""
    frames = traceback.frames if traceback else []
    return list(itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames))


def _first_line(frames: list[Any]) -> str | None:
    lines = (f"{f.file_name}:{f.line_num}" for f in frames if not _is_library(f.file_name))
    return next(lines, None)


def line_in_trace(traceback: Any) -> str | None:
    """`"file:line"` of the nearest frame outside the libraries, within the innermost trace."""
    return _first_line(_frames_in_this_trace(traceback))


def line_of_caller(traceback: Any) -> str:
    return _first_line(traceback.frames if traceback else []) or "unknown:0"


def is_rehearsal(traceback: Any) -> bool:
    """Linen's `scan` first runs its body in part, and leaves unused copies of what is constant."""
    frames = traceback.frames if traceback else []
    starts = (i for i, frame in enumerate(frames) if "trace_to_jaxpr" in frame.function_name)
    start = next(starts, len(frames))
    return any(
        frame.function_name == "trace_to_jaxpr_nounits"
        and caller.file_name.endswith("axes_scan.py")
        for frame, caller in itertools.pairwise(frames[start : start + 3])
    )
