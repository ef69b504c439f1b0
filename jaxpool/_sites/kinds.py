"""The kinds of site, and a choice among them."""

from collections.abc import Collection
from typing import Any, Literal

from jaxpool._pools.marks import POOL_NAMES

Kinds = Literal["all"] | Collection[str] | None
"""Which kinds of site to find: a list of names; `None` for every pool and activation; or `"all"`,
which adds `"max"` and `"mean"`."""

# Each of these is one call in a traced program, under its own name.
NAMED_ACTIVATIONS = frozenset(
    """celu elu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu
    silu soft_sign softplus sparse_plus sparse_sigmoid squareplus""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset({"max", "mean"})
ACTIVATIONS = NAMED_ACTIVATIONS | {"gelu", "sigmoid", "tanh"}


def parse_kinds(kinds: Any) -> frozenset[str]:
    valid = ACTIVATIONS | REDUCTIONS | POOL_NAMES | {"sum_pool"}
    if kinds is None:
        return valid - REDUCTIONS
    if isinstance(kinds, str) and kinds == "all":
        return valid
    is_collection = isinstance(kinds, Collection) and not isinstance(kinds, str)
    names = list(kinds) if is_collection else []
    if not names or not all(isinstance(name, str) and name in valid for name in names):
        raise (ValueError if isinstance(kinds, Collection) else TypeError)(
            f'kinds must be None, "all", or a list of one or more names, got {kinds!r}. The names '
            f"are {', '.join(sorted(valid))}."
        )
    return frozenset(names)
