"""Gradients of a model's layers, for either Flax API.

Each API supplies a `Forward`: it calls the model, and hands every call of a selected layer to an
interceptor, as `intercept(path, layer, call, x)`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state

from jaxpool._sites.zeros import add_to, type_of, zero_like_batch, zeros_of
from jaxpool._stored import Stored

Path = tuple[Any, ...]
"""The names that lead from a model to one of its modules: `("layers", 1)`."""

SelectLayer = Callable[[Path, Any], bool]
"""`select(path, layer)` says whether to take that module."""

OnInput = Callable[[Any], Any]
Intercept = Callable[[Path, Any, OnInput, Any], Any]
Forward = Callable[[Intercept], Any]

FOR_FUNCTIONS = (
    "For pools and activations that are called as functions, use jaxpool.gradient_report or "
    "jaxpool.rewrite_gradients."
)


class _Pair(NamedTuple):
    grad_input: Any
    grad_output: Any


class LayerGradients(_Pair, metaclass=Stored):
    """The gradients of a loss at one call of a layer; `None` for what is not a float.

    Attributes:
        grad_input: Shaped as the layer's first argument is.
        grad_output: Shaped as its result is.
    """

    __slots__ = ()


class LayerCall(NamedTuple):
    path: Path
    x_type: Any
    y_type: Any


def split_input(
    method: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """A layer's input, given by position or by name, and its other arguments."""
    if args:
        return args[0], args[1:], kwargs
    names = list(inspect.signature(method).parameters)[1:2]
    if not names or names[0] not in kwargs:
        raise TypeError(
            f"select chose {method.__qualname__}, which was called without an input. Choose only "
            "layers that map an array to an array."
        )
    return kwargs[names[0]], (), {k: v for k, v in kwargs.items() if k != names[0]}


class Survey(NamedTuple):
    """What a run would do: the calls of selected layers, its result's type, and its program."""

    calls: list[LayerCall]
    result_type: Any
    program: ClosedJaxpr

    def require_calls(self) -> None:
        if not self.calls:
            raise ValueError(
                "No selected layer was called. Call the model that is passed in, and, for anything "
                f"but jaxpool's layers, pass select=lambda path, layer: ... {FOR_FUNCTIONS}"
            )


def out_of_reach(path: Path) -> ValueError:
    return ValueError(
        f"The layer at {path} runs inside a transform, such as jit, scan, vmap or remat, where it "
        "cannot be reached. Move the transform outside this call, or leave the layer out with "
        "select. jaxpool.gradient_report and jaxpool.rewrite_gradients reach the pools and "
        "activations inside transforms."
    )


def survey(run: Forward) -> Survey:
    """Trace `run`, and compute nothing."""
    calls: list[Any] = []
    results = []

    def trace() -> None:
        outermost = get_opaque_trace_state()

        def note(path: Path, layer: Any, call: OnInput, x: Any) -> Any:
            if get_opaque_trace_state() != outermost:
                raise out_of_reach(path)
            slot = len(calls)
            calls.append(None)
            y = call(x)
            calls[slot] = LayerCall(path, type_of(x), type_of(y))
            return y

        results.append(type_of(run(note)))

    program = jax.make_jaxpr(trace)()
    return Survey(calls, results[0], program)


def gradients_by_path(run: Forward, surveyed: Survey) -> dict[Path, list[LayerGradients]]:
    """Add a zero to each call's input and output, and differentiate the loss in those."""
    surveyed.require_calls()
    calls, loss_type, program = surveyed
    if getattr(loss_type, "shape", None) != ():
        raise TypeError(f"loss_fn must return one float, got {loss_type}. Sum or average it.")

    def loss(zeros: list[LayerGradients]) -> Any:
        pending = iter(zeros)

        def perturb(path: Path, layer: Any, call: OnInput, x: Any) -> Any:
            before, after = next(pending)
            return add_to(call(add_to(x, before)), after)

        return run(perturb)

    types = [LayerGradients(call.x_type, call.y_type) for call in calls]
    found: dict[Path, list[LayerGradients]] = {}
    for call, pair in zip(
        calls, jax.grad(loss)(zeros_of(types, zero_like_batch(program.consts))), strict=True
    ):
        found.setdefault(call.path, []).append(pair)
    return found
