"""Which line of the user's code made an equation."""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "jaxtyping", "keras", "haiku", "optax", "jaxpool")
_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_CALLS = {
    (_JAX_SOURCE + os.path.join("nn", "functions.py"), "gelu"),
    *((_JAX_SOURCE + os.path.join("numpy", "reductions.py"), name) for name in ("max", "mean")),
}
# Where JAX has functions that are built on others, such as softmax and variance.
_JAX_FUNCTIONS = tuple(_JAX_SOURCE + name for name in ("nn", "numpy", "scipy", "ops", "image"))
# These only pass a maximum or a mean on, as a method or an alias.
_PASSING_ON = ("max", "amax", "mean", "meth")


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


def line_among(tracebacks: Sequence[Any], caller: Any) -> str:
    """For an equation and then those around it, from the inside out."""
    return next(filter(None, map(line_in_trace, tracebacks)), None) or line_of_caller(caller)


def functions_in_trace(traceback: Any) -> list[str]:
    return [frame.function_name for frame in _frames_in_this_trace(traceback)]


class JaxCall(NamedTuple):
    name: str | None
    # How far that function's code had run.
    position: int


def jax_call(traceback: Any) -> JaxCall:
    """The call of `jax.nn.gelu`, `jnp.max` or `jnp.mean` that made an equation, if one did."""
    for code, position in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if (code.co_filename, code.co_name) in _CALLS:
            return JaxCall(code.co_name, position)
        if "trace_to_jaxpr" in code.co_name or not _is_library(code.co_filename):
            break
    return JaxCall(None, 0)


def is_used_as_a_pool(traceback: Any) -> bool:
    """Whether a `jnp.max` or `jnp.mean` was called by the user's line or by a pooling layer."""
    codes = itertools.takewhile(lambda c: _is_library(c.co_filename), traceback.raw_frames()[0])
    callers = itertools.dropwhile(lambda c: (c.co_filename, c.co_name) not in _CALLS, codes)
    own = (c for c in callers if c.co_name.lstrip("_") not in _PASSING_ON)
    nearest = next(filter(_computes, own), None)
    return nearest is None or "pool" in os.path.basename(nearest.co_filename)


def _computes(code: Any) -> bool:
    """Whether this is a library's own code, and not what JAX runs to trace or transform."""
    return code.co_filename.startswith(_JAX_FUNCTIONS) or _JAX_SOURCE not in code.co_filename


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
