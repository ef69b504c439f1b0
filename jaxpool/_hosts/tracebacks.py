"""What the Python stack at an operation says: the user's line, and which function made it."""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, ClassVar

import jax

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "jaxtyping", "keras", "haiku", "optax", "jaxpool")
_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_OWN_SOURCE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_")
_CALLS = {
    (_JAX_SOURCE + os.path.join("nn", "functions.py"), "gelu"),
    *((_JAX_SOURCE + os.path.join("numpy", "reductions.py"), name) for name in ("max", "mean")),
}
# Where JAX has functions that are built on others, such as softmax and variance.
_JAX_FUNCTIONS = tuple(_JAX_SOURCE + name for name in ("nn", "numpy", "scipy", "ops", "image"))
# The methods and aliases through which a call reaches `jnp.max` or `jnp.mean`.
_PASSING_ON = ("max", "amax", "mean", "meth")


@functools.lru_cache(maxsize=1024)
def is_library(file: str) -> bool:
    # A library whose file is on the stack has been imported.
    folders = (
        folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    if file.startswith(("<frozen", *(folder + os.sep for folder in folders))):
        return True
    return file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file


def _frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """Each frame's code and the offset of its running instruction, from the innermost."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def _frames_in_this_trace(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """Traces are cached, so the frames outside one may be those of an earlier call."""
    return itertools.takewhile(lambda frame: not _starts_a_trace(frame[0]), _frames(traceback))


def _starts_a_trace(code: CodeType) -> bool:
    return "trace_to_jaxpr" in code.co_name


def _first_line(traceback: Any, frames: Iterator[tuple[CodeType, int]]) -> str | None:
    for code, offset in frames:
        if not is_library(code.co_filename):
            return f"{code.co_filename}:{traceback.code_addr2line(code, offset)}"
    return None


def line_in_trace(traceback: Any) -> str | None:
    """`"file:line"` of the nearest frame outside the libraries, within the innermost trace."""
    return _first_line(traceback, _frames_in_this_trace(traceback))


def line_of_caller(traceback: Any) -> str:
    return _first_line(traceback, _frames(traceback)) or "unknown:0"


def line_among(tracebacks: Sequence[Any], caller: Any) -> str:
    """The first user's line in `tracebacks`, which go from an equation outwards; or in `caller`."""
    return next(filter(None, map(line_in_trace, tracebacks)), None) or line_of_caller(caller)


def functions_in_trace(traceback: Any) -> list[str]:
    return [code.co_qualname for code, _ in _frames_in_this_trace(traceback)]


def jax_call(traceback: Any) -> str | None:
    """`"gelu"`, `"max"` or `"mean"`, if an operation is a part of JAX's function of that name."""
    for code, _ in _frames_in_this_trace(traceback):
        if (code.co_filename, code.co_name) in _CALLS:
            return code.co_name
        if not is_library(code.co_filename):
            break
    return None


def is_used_as_a_pool(traceback: Any) -> bool:
    """Whether a `jnp.max` or `jnp.mean` was called by the user's line or by a pooling layer."""
    codes = itertools.takewhile(lambda c: is_library(c.co_filename), traceback.raw_frames()[0])
    callers = itertools.dropwhile(lambda c: (c.co_filename, c.co_name) not in _CALLS, codes)
    own = (c for c in callers if c.co_name.lstrip("_") not in _PASSING_ON)
    nearest = next(filter(_computes, own), None)
    return nearest is None or "pool" in os.path.basename(nearest.co_filename)


def _computes(code: Any) -> bool:
    """Whether this is a library's own code, and not what JAX runs to trace or transform."""
    return code.co_filename.startswith(_JAX_FUNCTIONS) or _JAX_SOURCE not in code.co_filename


def is_rehearsal(traceback: Any) -> bool:
    """Whether Linen's `scan` made an operation while it looked for the constants in its body.

    That leaves unused copies of the operations on constants. The real ones come later, in the scan.
    """
    codes = itertools.dropwhile(
        lambda c: not _starts_a_trace(c), (c for c, _ in _frames(traceback))
    )
    return any(
        code.co_name == "trace_to_jaxpr_nounits" and caller.co_filename.endswith("axes_scan.py")
        for code, caller in itertools.pairwise(itertools.islice(codes, 3))
    )


def running_objects(boundary: int) -> Iterator[Any]:
    """The `self` of each method that is running, out to the frame whose `id` is `boundary`."""
    frame: Any = sys._getframe(1)
    while frame is not None and id(frame) != boundary:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self" and not _is_plumbing(code):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _is_plumbing(code: CodeType) -> bool:
    return code.co_filename.startswith((_JAX_SOURCE, _OWN_SOURCE))


class GeluProgress:
    """Follows the operations of one call of `jax.nn.gelu`, to tell which of them is its last."""

    # The operation at the heart of each form, and how many products come after it.
    CORES: ClassVar[dict[str, int]] = {"tanh": 2, "erfc": 1}

    def __init__(self) -> None:
        self._products_left: int | None = None

    def ends_with(self, primitive_name: str) -> bool:
        if primitive_name in self.CORES:
            self._products_left = self.CORES[primitive_name]
        elif primitive_name == "mul" and self._products_left:
            self._products_left -= 1
        return self._products_left == 0
