"""Why a JAX function and a torch function disagree."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.callables import check_callable
from jaxpool._stored import Stored
from jaxpool._tools.ports.advice import advice_for, describe
from jaxpool._tools.ports.differences import Compared, first_differing
from jaxpool._tools.ports.experiments import Experiment
from jaxpool._tools.ports.inputs import data_positions, float_positions, parse_inputs
from jaxpool._tools.ports.matching import FirstDifference
from jaxpool._tools.ports.outputs import UnpairedOutputsError
from jaxpool._tools.ports.recording import Node
from jaxpool._tools.ports.tolerances import Tolerances
from jaxpool._tools.ports.torch_side import TorchSide

_MENDS = {
    "shape": "Check the stride (Flax's default is 1, and torch's is the window), ceil_mode and the "
    "padding.",
    "borders": "The middle agrees. Check the padding, and the divisor of an average: "
    "count_include_pad.",
    "ties": "The gradients agree on jittered inputs, so they part at a tie or a kink. torch gives "
    'a tied window\'s gradient to the first maximum: pass ties="first".',
    "half floats": "They agree on the same inputs in float32, so the cause is the rounding of half "
    "floats, or a tie that it makes. Compare in float32, or pass a larger atol.",
    "values": "Check the formula, the weights and the padding.",
}
# A tie, or a lost or wrong rule, moves a gradient by more than this share of its size.
_SLIGHT = 1e-3


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(metaclass=Stored):
    """What `compare_with_torch` found. It is true if the two agree, and prints as its `message`.

    Attributes:
        cause: `None`, `"layout"`, `"shape"`, `"borders"`, `"values"`, `"ties"`, `"gradients"` or
            `"not finite"`.
        message: The worst element with both values, and the likely mend.
        first_difference: The layer, operation and line at which the values part. It is `None` where
            they do not part, where the layout is the cause, or if `jax_fn` cannot be traced.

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
    *more: ArrayLike,
    channels_last: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Compare values, and input gradients under one seeded cotangent, and say why they differ.

    Gradients are compared in the inputs that hold floats, and not in the weights. No input, model
    or random stream is changed, so in-place layers and batch statistics do no harm. Both sides
    multiply at full precision, without TF32. To find a cause, they may also be run on shuffled and
    jittered inputs. A near tie or kink that rounding decides in two ways is no difference.

    Args:
        torch_fn: A function or module that takes the inputs by position. It returns a tensor, or
            tuples, named tuples or mappings of them.
        jax_fn: Its port. Mappings pair with torch's by key.
        x: A NumPy, JAX or torch array of floats, integers or booleans, in torch's layout.
        *more: Further inputs, like `x`. A message calls the first of them `more[0]`.
        channels_last: Whether `jax_fn` takes axis 1 last, and gives it so, in every array of three
            or more axes.
        rtol: By default 1e-9 where torch gives float64, 1e-4 for float32, 5e-3 for float16 and
            3e-2 for bfloat16. Integers and booleans must be equal.
        atol: By default 1e-10, 1e-5, 2e-3 or 1e-2 times the array's largest magnitude. Elements
            above 10, such as masked logits, count only as far as their rounding is measured to
            reach the element that is compared.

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

        With a mask as a second input:

        >>> def masked_mean(x, mask):
        ...     return (x * mask).sum(1) / mask.sum(1)
        >>> x, mask = jnp.array([[1.0, 2.0, 9.0]]), jnp.array([[True, True, False]])
        >>> compare_with_torch(masked_mean, lambda x, mask: x.mean(1), x, mask).cause
        'values'
    """
    check_callable(torch_fn=torch_fn, jax_fn=jax_fn)
    is_last, tolerances = checks.flag("channels_last", channels_last), Tolerances.parse(rtol, atol)
    torch_side = TorchSide(torch_fn, (x, *more))
    experiment = Experiment(torch_side, jax_fn, is_last, tolerances, parse_inputs((x, *more)))

    # Outside the `try`, so that an error in torch is not taken for the port's.
    _ = experiment.torchs_outputs
    try:
        outputs = experiment.outputs
    except UnpairedOutputsError as error:
        return Comparison("shape", str(error))
    except Exception as error:
        if experiment.other_layout_agrees():
            return _layout(not is_last, f"As it is, jax_fn raises {type(error).__name__}.")
        raise
    if output := first_differing(outputs):
        return _why_outputs_differ(experiment, output)
    if (refusal := _nothing_to_compare(outputs)) is not None:
        return refusal
    if gradient := first_differing(experiment.gradients):
        return _why_gradients_differ(experiment, gradient)
    return _agreement(outputs, experiment.gradients)


def _why_outputs_differ(experiment: Experiment, output: Compared) -> Comparison:
    problem = output.describe()
    if experiment.other_layout_agrees():
        return _layout(not experiment.channels_last, problem)
    if not output.has_one_shape:
        cause = "shape"
    else:
        cause = "borders" if experiment.middles_agree(output) else "values"
    if nodes := experiment.origin_of(output):
        return _located(cause, *nodes, problem + " The middle agrees." * (cause == "borders"))
    return Comparison(cause, f"{problem} {_MENDS[cause]}")


def _why_gradients_differ(experiment: Experiment, gradient: Compared) -> Comparison:
    if nodes := experiment.drift_behind(gradient):
        problem = f"The values part there by less than the tolerance. {gradient.describe()}"
        return _located("gradients", *nodes, problem)
    gradients = experiment.gradients_at_torchs_values()
    remaining = first_differing(gradients)
    if remaining is None:
        flipped = ", once near ties and kinks that rounding flipped are decided as in torch"
        return _agreement(experiment.outputs, gradients, flipped)
    problem = remaining.describe()
    if experiment.gradients_agree_in_float32():
        return Comparison("gradients", f"{problem} {_MENDS['half floats']}")
    # Jitter changes the scale of the inputs, which alone can bring a slight error within bounds.
    if not _is_slight(remaining) and experiment.jittered_gradients_agree():
        return Comparison("ties", f"{problem} {_MENDS['ties']}")
    position = float_positions(experiment.inputs)[gradients.index(remaining)]
    is_mask = position not in data_positions(experiment.inputs)
    return Comparison("gradients", f"{problem} {_gradient_mend(remaining, is_mask)}")


def _is_slight(gradient: Compared) -> bool:
    ours, theirs = (a.astype(float) for a in (gradient.ours, gradient.theirs))
    return bool(np.allclose(ours, theirs, _SLIGHT, _SLIGHT * np.median(np.abs(theirs))))


def _gradient_mend(gradient: Compared, is_mask: bool) -> str:
    if is_mask:
        return "The values agree. If that input is a mask, pass it as booleans or integers."
    if _is_slight(gradient):
        return (
            "The difference is slight. Check constants such as epsilon, and approximations. If it "
            "is only rounding, it shrinks in float64."
        )
    if not gradient.theirs.any():
        return "torch's is 0 everywhere: look for no_grad, inference_mode or detach in torch_fn."
    return (
        "The values agree. Look for stop_gradient, detach, a cast through integers or a custom "
        "backward rule."
    )


def _nothing_to_compare(found: list[Compared]) -> Comparison | None:
    """Two arrays of NaN are equal element by element, whatever made them."""
    for result in found:
        if result.theirs.size and not np.isfinite(result.theirs).any():
            return Comparison(
                "not finite",
                f"The {result.name} has no finite element on either side, so it says nothing of "
                "the port. Check the weights, and pass inputs for which it is finite.",
            )
    return None


def _agreement(outputs: list[Compared], gradients: list[Compared], proviso: str = "") -> Comparison:
    """The verdict where no element differs. It says what was not compared."""
    if (refusal := _nothing_to_compare(gradients)) is not None:
        return refusal
    if gradients:
        text = f"Values agree, and so do the inputs' gradients{proviso}."
        text += " The weights' gradients were not compared."
    else:
        text = "Values agree. No input holds floats, so no gradients were compared."
    for result in (*outputs, *gradients):
        if count := np.count_nonzero(np.isnan(result.theirs)):
            share = f"{count} of {result.theirs.size} elements"
            text += f" On both sides, the {result.name} is NaN at {share}."
        elif result.theirs.size and not result.theirs.any() and not result.ours.any():
            text += f" On both sides, the {result.name} is 0 everywhere."
    return Comparison(None, text)


def _located(cause: str, theirs: Node, ours: Node, problem: str) -> Comparison:
    message = f"{describe(theirs, ours)} {advice_for(theirs)} {problem}"
    return Comparison(cause, message, FirstDifference(theirs.place, theirs.operation, ours.place))


def _layout(wanted: bool, problem: str) -> Comparison:
    takes = "last" if wanted else "first, as torch does"
    return Comparison(
        "layout",
        f"{problem} The values agree with channels_last={wanted}: jax_fn takes the channels "
        f"{takes}. Pass that, or change the axes that it pools.",
    )
