"""Why a JAX function and a torch function disagree."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.callables import check_callable
from jaxpool._stored import Stored
from jaxpool._tools.ports.advice import advice_for, describe
from jaxpool._tools.ports.differences import Compared, differing
from jaxpool._tools.ports.experiments import Experiment
from jaxpool._tools.ports.inputs import data_positions, float_positions, parse_inputs
from jaxpool._tools.ports.locating import drift_behind, origin_of
from jaxpool._tools.ports.matching import FirstDifference, Parting
from jaxpool._tools.ports.outputs import UnpairedOutputsError, output_name
from jaxpool._tools.ports.tolerances import Tolerances
from jaxpool._tools.ports.torch_side import TorchSide

_MENDS = {
    "shape": "Check the stride (Flax's default is 1, and torch's is the window), ceil_mode and the "
    "padding.",
    "borders": "The middle agrees. Check the padding, and the divisor of an average: "
    "count_include_pad.",
    "ties": "The gradients agree on jittered inputs, so they part at a tie or a kink. torch gives "
    'a tied window\'s gradient to the first maximum: pass ties="first".',
    "values": "Check the formula, the weights and the padding.",
}
# A tie, or a lost or wrong rule, moves a gradient by more than this share of its size.
_SLIGHT = 1e-3


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(metaclass=Stored):
    """What `compare_with_torch` found. It is true if the two agree, and prints as its `message`.

    Attributes:
        cause: `None`, `"layout"`, `"shape"`, `"borders"`, `"values"`, `"ties"`, `"gradients"`,
            `"rounding"` or `"not finite"`.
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
    """Compare values, and each output's gradient in the inputs, and say why they differ.

    Gradients are compared in the inputs that hold floats, and not in the weights. No input, model
    or random stream is changed, so in-place layers and batch statistics do no harm. Both sides
    multiply at full precision, without TF32. To find a cause, they may also be run on shuffled and
    jittered inputs. A near tie or kink that rounding decides in two ways is no difference. Nor is
    one that is under 1% of the result's size and goes away in float64, unless you give a tolerance.

    Args:
        torch_fn: A function or module that takes the inputs by position. It returns a tensor, or
            tuples, named tuples or mappings of them.
        jax_fn: Its port. Mappings pair with torch's by key.
        x: A NumPy, JAX or torch array of floats, integers or booleans, in torch's layout.
        *more: Further inputs, like `x`. A message calls the first of them `more[0]`.
        channels_last: Whether `jax_fn` takes axis 1 last, in every input of three or more axes. It
            may give each output in either layout.
        rtol: By default 1e-9 where torch gives float64, 1e-4 for float32, 5e-3 for float16 and
            3e-2 for bfloat16. Integers and booleans must be equal.
        atol: By default 1e-10, 1e-5, 2e-3 or 1e-2 times the array's largest magnitude. Elements
            above 10, such as masked logits, count only as far as torch's own rounding needs.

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
    if wrong := experiment.wrong(outputs):
        return _why_outputs_differ(experiment, wrong[0])
    if (refusal := _nothing_to_compare(outputs)) is not None:
        return refusal
    if any(gradient.differs for gradient in experiment.gradients):
        return _judge_gradients(experiment)
    return _agreement(experiment, experiment.gradients)


def _why_outputs_differ(experiment: Experiment, output: Compared) -> Comparison:
    problem = output.describe()
    if output.shrinks:
        return _rounding(experiment, output, "values", origin_of(experiment, output))
    if experiment.other_layout_agrees():
        return _layout(not experiment.channels_last, problem)
    if not output.has_one_shape:
        cause = "shape"
    else:
        cause = "borders" if experiment.middles_agree(output) else "values"
    if parting := origin_of(experiment, output):
        problem += " The middle agrees." * (cause == "borders")
        return _located(cause, parting, f"{advice_for(parting)} {problem}")
    return Comparison(cause, f"{problem} {_MENDS[cause]}")


def _judge_gradients(experiment: Experiment) -> Comparison:
    worst = differing(experiment.gradients)[0]
    if not worst.shrinks and (parting := drift_behind(experiment, worst)):
        problem = f"The values part there by less than the tolerance. {worst.describe()}"
        return _located("gradients", parting, f"{advice_for(parting)} {problem}")
    gradients = experiment.gradients_at_torchs_values()
    tied = next(filter(_may_be_a_tie, differing(gradients)), None)
    if tied and experiment.jittered_gradients_agree(tied):
        return Comparison("ties", f"{tied.describe()} {_MENDS['ties']}")
    if not (wrong := experiment.wrong(gradients)):
        flipped = ", at torch's intermediate values, which decide near ties and kinks"
        return _agreement(experiment, gradients, flipped * (not differing(gradients)))
    if wrong[0].shrinks:
        return _rounding(experiment, wrong[0], "gradients", drift_behind(experiment, wrong[0]))
    positions = float_positions(experiment.inputs)
    position = positions[gradients.index(wrong[0]) % len(positions)]
    is_mask = position not in data_positions(experiment.inputs)
    return Comparison("gradients", f"{wrong[0].describe()} {_gradient_mend(wrong[0], is_mask)}")


def _may_be_a_tie(gradient: Compared) -> bool:
    """Jitter changes the scale of the inputs, which alone can bring other errors within bounds."""
    if _is_slight(gradient):
        return False
    if not gradient.shrinks:
        return True
    # A tie moves much of an element's gradient. So does rounding, if the whole gradient is no
    # larger than the rounding of the cotangent, which is about 1.
    worst = gradient.excess.max()
    is_tiny = worst < 100 * jnp.finfo(gradient.theirs.dtype).eps and not gradient.is_small
    return bool(worst > 0.1 * gradient.sizes[1] and not is_tiny)


def _rounding(
    experiment: Experiment, result: Compared, otherwise: str, parting: Parting | None
) -> Comparison:
    """For a difference that shrinks in float64, but does not pass. A user's tolerance is final."""
    floats = (
        "half floats"
        if min(a.dtype.itemsize for a in (result.ours, result.theirs)) < 4
        else "floats"
    )
    text = f"{result.describe()} It goes away in float64, so the cause is the rounding of {floats}"
    if experiment.port_is_narrower:
        text += ": the port computes in a narrower dtype than torch."
    else:
        text += (
            ", a tie that it makes, or a constant that suits one dtype, as an epsilon or a mask."
        )
    cause = "rounding" if experiment.tolerances == (None, None) else otherwise
    return _located(cause, parting, text) if parting else Comparison(cause, text)


def _is_slight(gradient: Compared) -> bool:
    ours, theirs = (a.astype(float) for a in (gradient.ours, gradient.theirs))
    return bool(np.allclose(ours, theirs, _SLIGHT, _SLIGHT * np.median(np.abs(theirs))))


def _gradient_mend(gradient: Compared, is_mask: bool) -> str:
    if is_mask:
        return "The values agree. If that input is a mask, pass it as booleans or integers."
    if _is_slight(gradient):
        return "The difference is slight. Check constants such as epsilon, and approximations."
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


def _agreement(experiment: Experiment, gradients: list[Compared], proviso: str = "") -> Comparison:
    """The verdict where no element differs. It says what was not compared."""
    if (refusal := _nothing_to_compare(gradients)) is not None:
        return refusal
    if gradients:
        text = f"Values agree, and so do the inputs' gradients{proviso}."
        text += " The weights' gradients were not compared."
    else:
        text = "Values agree. No float output has a float input, so no gradients were compared."
    for path in experiment.unmoved:
        text += f" The {output_name(path)} is not channels-last, and was compared as it is."
    for result in (*experiment.outputs, *gradients):
        if result.differs:
            text += f" The {result.name} differs by {result.sizes[0]:.2g}, as a root mean square, "
            text += (
                f"on a size of {result.sizes[1]:.2g}. That is rounding: it goes away in float64."
            )
        if count := np.count_nonzero(np.isnan(result.theirs)):
            share = f"{count} of {result.theirs.size} elements"
            text += f" On both sides, the {result.name} is NaN at {share}."
        elif result.theirs.size and not result.theirs.any() and not result.ours.any():
            text += f" On both sides, the {result.name} is 0 everywhere."
    return Comparison(None, text)


def _located(cause: str, parting: Parting, text: str) -> Comparison:
    first = FirstDifference(parting.theirs.place, parting.theirs.operation, parting.ours.place)
    return Comparison(cause, f"{describe(parting)} {text}", first)


def _layout(wanted: bool, problem: str) -> Comparison:
    takes = "last" if wanted else "first, as torch does"
    return Comparison(
        "layout",
        f"{problem} The values agree with channels_last={wanted}: jax_fn takes the channels "
        f"{takes}. Pass that, or change the axes that it pools.",
    )
