"""What to check, for the torch operation at which a port first differs."""

import os
import re

from jaxpool._tools.ports.matching import Parting

_SAME = 'Pass torch\'s numbers for the padding: "SAME" can shift every window.'
_EVAL = "The torch module is in training mode: call .eval() on it, unless the port trains too."
_MASK = (
    "Check that the port applies the mask here. A mean must leave the padding out of both its sum "
    "and its count."
)
_BY_OPERATION = {
    "embedding": "Check the table, and any offset or padding of the ids.",
    "attention": "Check the mask and which of its values hides a position, the scale, and how the "
    "heads are split.",
    "conv": f"Check the stride, dilation and groups, and the order of the kernel's axes. {_SAME}",
    "adaptive": "Check the axes, the output's size, and whether it is a mean or a maximum.",
    "max_pool": "Check that the port takes a maximum, and its window, stride (Flax's default is 1, "
    f"and torch's is the window) and ceil_mode. {_SAME}",
    "avg_pool": "Check that the port takes an average, and its window, stride (Flax's default is "
    f"1, and torch's is the window), ceil_mode and count_include_pad. {_SAME}",
    "lp_pool": "Check p, the window and the stride. torch's Lp pool takes no absolute value.",
    "batch_norm": "Check that the port uses the running statistics (use_running_average, or "
    ".eval() in NNX), that they were copied, and epsilon.",
    "norm": "Check epsilon (by default 1e-6 in Flax, and 1e-5 in torch), the axes, the scale and "
    "the bias.",
    "dropout": "Make the port deterministic: the two never drop the same elements.",
    "linear|matmul|mm$": "Check that the weight is transposed, the bias, and the order in which "
    "features were flattened.",
    "gelu": "JAX's gelu is approximate by default, and torch's is exact.",
    "elu|silu|sigmoid|tanh|hard|soft|mish": "Check that the port uses the same activation, with "
    "the same constants.",
    "": "Check that the port does the same there, to the same operands.",
}


def describe(parting: Parting) -> str:
    theirs, ours, is_after = parting
    layer = f" in layer {theirs.place!r}" if theirs.place else ""
    where = "after" if is_after else "at"
    return (
        f"The first difference is {where} torch's {theirs.operation}{layer}, and "
        f"{os.path.basename(ours.place)} in JAX."
    )


def advice_for(parting: Parting) -> str:
    theirs = parting.theirs
    if parting.is_after:
        return "The port has that value too. Check what it does next, and the order of its axes."
    if theirs.is_training and re.search("batch_norm|dropout", theirs.operation):
        return _EVAL
    reads_a_mask = {parent.is_data for parent in theirs.parents} == {True, False}
    if reads_a_mask and re.match("_*(mul|div|true_?div|where|masked)", theirs.operation):
        return _MASK
    return next(text for name, text in _BY_OPERATION.items() if re.search(name, theirs.operation))
