"""Why a JAX function and a torch function disagree."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._tools.ports.advice import advice_for, describe
from jaxpool._tools.ports.matching import FirstDifference, Matching
from jaxpool._tools.ports.recording import Node
from jaxpool._tools.ports.sides import Evaluation, JaxSide, TorchSide, TracedSide, as_numpy

# By dtype: the default `rtol`, and the default `atol` as a share of the largest magnitude.
_TOLERANCES = {
    "float64": (1e-9, 1e-10),
    "float32": (1e-4, 1e-5),
    "float16": (5e-3, 2e-3),
    "bfloat16": (3e-2, 1e-2),
}
# Shifted windows often hold the same maximum by chance, so a place must agree this many times.
_SAMPLES_PER_PLACE = 64

_MENDS = {
    "shape": "Check the stride (Flax's default is 1, and torch's is the window), ceil_mode and the "
    "padding.",
    "borders": "The middle agrees. Check the padding, and the divisor of an average: "
    "count_include_pad.",
    "ties": "The gradients agree once x is jittered, so they part at a tie or a kink. torch gives "
    'a tied window\'s gradient to the first maximum: pass ties="first".',
    "values": "Check the formula, the weights and the padding.",
    "gradients": "The values agree. Look for stop_gradient, detach, a cast through integers or a "
    "custom backward rule.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare_with_torch` found. It is true if the two agree, and prints as its `message`.

    Attributes:
        cause: `None`, `"layout"`, `"shape"`, `"borders"`, `"values"`, `"ties"` or `"gradients"`.
        message: The worst element with both values, and the likely mend.
        first_difference: The layer, operation and line at which the values part. It is `None` where
            they agree, where the layout is the cause, or if `jax_fn` cannot be traced.

    Examples:
        >>> import torch
        >>> def port(x):
        ...     return max_pool(x, 2, axes=-1)
        >>> compare_with_torch(torch.nn.MaxPool1d(2), port, jnp.ones((1, 4))).cause
        'ties'
    """

    cause: str | None
    message: str
    first_difference: FirstDifference | None = None

    def __bool__(self) -> bool:
        return self.cause is None

    def __repr__(self) -> str:
        return f"{self.cause or 'agree'}: {self.message}"


def compare_with_torch(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    x: ArrayLike,
    *,
    channels_last: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Compare values, and input gradients under one seeded cotangent, and say why they differ.

    Both run on copies of `x` and of a torch or NNX module, so in-place layers and batch statistics
    do no harm. Both multiply at full precision, without TF32. To find a cause, they may also be run
    on shuffled and jittered copies of `x`. A near tie or kink that rounding decides in two ways is
    no difference.

    Args:
        torch_fn: A function or module, from one tensor to a tensor or a tuple of them.
        jax_fn: Its port.
        x: A NumPy, JAX or torch array of floats, in torch's layout.
        channels_last: Whether `jax_fn` takes axis 1 last, and gives it so.
        rtol: By default 1e-9 for float64, 1e-4 for float32, 5e-3 for float16 and 3e-2 for bfloat16.
        atol: By default 1e-10, 1e-5, 2e-3 or 1e-2 times the largest magnitude in the array.

    Returns:
        A result that is true if the two agree, and otherwise names the cause.

    Raises:
        ImportError: torch is not installed.

    Examples:
        >>> import torch
        >>> def port(x):
        ...     return max_pool(x, 2, axes=-1, ties="first")
        >>> bool(compare_with_torch(torch.nn.MaxPool1d(2), port, jnp.ones((1, 4))))
        True
    """
    check_callable(torch_fn=torch_fn, jax_fn=jax_fn)
    is_last = checks.flag("channels_last", channels_last)
    tolerances = _Tolerances(_tolerance("rtol", rtol), _tolerance("atol", atol))
    torch_side, x = TorchSide(torch_fn, x), as_numpy(x)
    pair = _Pair(torch_side, JaxSide(jax_fn, is_last), tolerances)
    other_layout = pair._replace(jax=JaxSide(jax_fn, not is_last))

    theirs = torch_side.evaluate(x)
    try:
        ours = pair.jax.evaluate(x)
    except Exception as error:
        if other_layout.values_agree(x, theirs):
            return _layout(not is_last, f"As it is, jax_fn raises {type(error).__name__}.")
        raise
    if problem := tolerances.worst_of("output", ours.outputs, theirs.outputs):
        if other_layout.values_agree(x, theirs):
            return _layout(not is_last, problem)
        if _shapes(ours.outputs) != _shapes(theirs.outputs):
            cause = "shape"
        else:
            cause = "borders" if pair.middles_agree(x) else "values"
        if nodes := pair.first_difference(x):
            first = FirstDifference(nodes[0].place, nodes[0].operation, nodes[1].place)
            middle = " The middle agrees." * (cause == "borders")
            message = f"{describe(*nodes)} {advice_for(nodes[0])} {problem}{middle}"
            return Comparison(cause, message, first)
    elif not tolerances.worst_of("gradient", *_gradients(ours, theirs)):
        return Comparison(None, "Values and gradients agree.")
    elif problem := pair.gradient_problem(x):
        cause = "ties" if pair.jittered_gradients_agree(x) else "gradients"
    else:
        flipped = "once near ties and kinks that rounding flipped are decided as in torch"
        return Comparison(None, f"Values agree, and so do gradients, {flipped}.")
    return Comparison(cause, f"{problem} {_MENDS[cause]}")


def _layout(wanted: bool, problem: str) -> Comparison:
    takes = "last" if wanted else "first, as torch does"
    return Comparison(
        "layout",
        f"{problem} The values agree with channels_last={wanted}: jax_fn takes the channels "
        f"{takes}. Pass that, or change the axes that it pools.",
    )


def _tolerance(name: str, value: Any) -> float | None:
    if value is not None and not checks.real_number(name, value) >= 0:
        raise ValueError(f"{name} must be 0 or more, got {value}. Pass None for the default.")
    return value


def _shapes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _gradients(ours: Evaluation, theirs: Evaluation) -> tuple[list[np.ndarray], list[np.ndarray]]:
    rng = np.random.default_rng(0)
    # Multiples of 1/8 are exact in every float dtype, so both sides get the same cotangent.
    cotangents = [rng.integers(4, 17, y.shape) / 8 for y in theirs.outputs]
    return [ours.gradient(cotangents)], [theirs.gradient(cotangents)]


class _Tolerances(NamedTuple):
    rtol: float | None
    atol: float | None

    def excess(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """How far each element is past its tolerance; not positive where the two agree."""
        floats = [a.dtype.name for a in (ours, theirs) if dtypes.is_float(a.dtype)]
        rtol, share = max((_TOLERANCES[name] for name in floats), default=(0, 0))
        ours, theirs = ours.astype(float), theirs.astype(float)
        sizes = np.where(np.isfinite(theirs), np.abs(theirs), 0)
        atol = share * sizes.max(initial=0) if self.atol is None else self.atol
        allowed = atol + (rtol if self.rtol is None else self.rtol) * sizes
        with np.errstate(invalid="ignore"):
            excess = np.abs(ours - theirs) - allowed * bool(floats)
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return np.where(is_same, 0, np.where(np.isnan(excess), np.inf, excess))

    def worst_of(self, what: str, ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
        """Describe the worst difference; empty if there is none."""
        if _shapes(ours) != _shapes(theirs):
            got, wanted = (" and ".join(map(str, _shapes(side))) for side in (ours, theirs))
            return f"In torch's layout, the {what} has shape {got} in JAX, and {wanted} in torch."
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            excess = self.excess(a, b)
            if count := np.count_nonzero(excess > 0):
                place = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
                name = f"The {what}" if len(ours) == 1 else f"The {what} at position {number}"
                return (
                    f"{name} differs at {count} of {excess.size} elements. The worst is {place}: "
                    f"JAX gives {float(a[place]):.8g}, and torch {float(b[place]):.8g}."
                )
        return ""


class _Pair(NamedTuple):
    """The experiments that tell the causes apart."""

    torch: TorchSide
    jax: JaxSide
    tolerances: _Tolerances

    def values_agree(self, x: np.ndarray, theirs: Evaluation) -> bool:
        # A function may well refuse a layout that it was not written for.
        with contextlib.suppress(Exception):
            ours = self.jax.evaluate(x)
            return not self.tolerances.worst_of("output", ours.outputs, theirs.outputs)
        return False

    def _matching(self, theirs: list[Node], ours: TracedSide) -> Matching:
        # The user's `atol` suits the size of the output, and not that of the results before it.
        tolerances = self.tolerances._replace(atol=None)
        return Matching(theirs, ours.nodes, lambda a, b: (tolerances.excess(a, b) <= 0).all())

    def first_difference(self, x: np.ndarray) -> tuple[Node, Node] | None:
        if (ours := self.jax.traced(x)) is None:
            return None
        theirs, outputs = self.torch.nodes(x)
        return self._matching(theirs, ours).first_difference(outputs)

    def gradient_problem(self, x: np.ndarray) -> str:
        """Describe the worst difference in the gradients; empty if there is none.

        Each JAX result that matches one of torch's is given torch's exact value, so that rounding
        cannot decide a tie differently on the two sides.
        """
        side = self.jax
        if (ours := side.traced(x)) is not None:
            side = ours.with_values(self._matching(self.torch.nodes(x)[0], ours).torchs_values())
        gradients = _gradients(side.evaluate(x), self.torch.evaluate(x))
        return self.tolerances.worst_of("gradient", *gradients)

    def middles_agree(self, x: np.ndarray) -> bool:
        """Whether a middle place agrees in every example and channel, and for shuffled `x`."""
        rng, samples = np.random.default_rng(0), 0
        agreed: list[np.ndarray] = []
        while samples < _SAMPLES_PER_PLACE or len(agreed) < 2:
            point = _jittered(rng.permutation(x.ravel()).reshape(x.shape), rng) if agreed else x
            ours, theirs = (side.evaluate(point).outputs[0] for side in (self.jax, self.torch))
            if math.prod(theirs.shape[2:]) <= 1 or not theirs.size:
                return False
            middle = np.ix_(*([(n - 1) // 2, n // 2] for n in theirs.shape[2:]))
            is_close = np.asarray((self.tolerances.excess(ours, theirs) <= 0).all((0, 1)))
            if not agreed and is_close.all():
                # The difference is in another output, such as the indices.
                return False
            agreed.append(is_close[middle])
            samples += math.prod(theirs.shape[:2])
        return bool(np.all(agreed, 0).any())

    def jittered_gradients_agree(self, x: np.ndarray) -> bool:
        # Half floats have too few values to break every tie, so try float32 first. A function may
        # refuse float32, so errors there are ignored.
        wider = [jnp.promote_types(x.dtype, np.float32)] * (x.dtype.itemsize < 4)
        rng = np.random.default_rng(0)
        for dtype, _ in itertools.product([*wider, x.dtype], range(3)):
            point = _jittered(x.astype(dtype), rng)
            with contextlib.suppress(*[Exception] * (dtype != x.dtype)):
                if not self.gradient_problem(point):
                    return True
        return False


def _jittered(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`x` with each element raised by its own amount, up to a quarter of the mean magnitude."""
    sizes = np.abs(x[np.isfinite(x)].astype(float))
    scale = sizes.mean() if sizes.any() else 1.0
    shares = (rng.permutation(x.size).reshape(x.shape) + 1) / x.size
    return (x.astype(float) + 0.25 * scale * shares).astype(x.dtype)
