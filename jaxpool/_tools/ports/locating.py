"""Choosing the run in which to look for the first difference, and how small an error counts."""

from jaxpool._tools.ports.differences import Compared, differing
from jaxpool._tools.ports.experiments import Experiment, Paired
from jaxpool._tools.ports.matching import EPSILONS, Matching, Parting
from jaxpool._tools.ports.pairing import least_error

# An error in a node is not blamed for one more than this many times as large in an output, or in a
# gradient. The second is strict, since a gradient can differ with no error in any node.
_OUTPUT_GAIN, _GRADIENT_GAIN = 1000, 10
# One right operation may magnify the error of its operands this much.
_STEP_GAIN = 100


def _recording_and_floor(experiment: Experiment, result: Compared) -> tuple[Paired, float | None]:
    if result.shrinks:
        return experiment.paired(wide=False), EPSILONS * experiment.torchs_epsilon
    # In float64 a small mistake stands out. But a program in half floats keeps its rounded
    # constants, and would match nowhere.
    wide = result.wide_sizes is not None and experiment.ports_epsilon < 1e-6
    return experiment.paired(wide=wide), 2 * experiment.ports_epsilon if wide else None


def origin_of(experiment: Experiment, output: Compared) -> Parting | None:
    """Where the outputs start to differ."""
    if experiment.traced is None:
        return None
    (pairs, ours, returned), floor = _recording_and_floor(experiment, output)
    alike = [each for each in differing(experiment.outputs) if each.shrinks == output.shrinks]
    by_output = zip(returned, experiment.outputs, strict=True)
    wrong = [node for node, each in by_output if node and each in alike]
    matching = Matching(pairs, ours, output.error / _OUTPUT_GAIN, floor)
    parting = matching.first_difference(wrong)
    if not (floor and parting):
        return parting
    if least_error(parting.theirs, ours) < _STEP_GAIN * matching.inherited[parting.theirs]:
        # There an error only outgrew the tolerance. It began as one that seemed negligible.
        return Matching(pairs, ours, 0, floor).first_difference(wrong)
    return parting


def drift_behind(experiment: Experiment, gradient: Compared) -> Parting | None:
    """Where values part within the tolerance, by enough to explain the gradient's error."""
    if experiment.traced is None:
        return None
    (pairs, ours, returned), floor = _recording_and_floor(experiment, gradient)
    matching = Matching(pairs, ours, gradient.error / _GRADIENT_GAIN, floor)
    parting = matching.first_difference([node for node in returned if node and node.is_data])
    return parting if parting and parting.theirs in matching.drifted else None
