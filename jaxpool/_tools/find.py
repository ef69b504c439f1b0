"""Listing a model's pools and activations."""

from collections.abc import Callable
from typing import Any

from jaxpool._arguments.callables import check_callable
from jaxpool._sites.calls import trace
from jaxpool._sites.choosing import WRAP_THE_LOSS
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.search import Site, search


def find_sites(fn: Callable[..., Any], *args: Any, kinds: Kinds = None) -> list[Site]:
    """List the pools and activations in `fn(*args)`, in program order. Nothing is computed.

    Args:
        fn: Any function or model that can be traced. A model's state stays as it is.
        args: Anything. A `jax.ShapeDtypeStruct` stands for an array.
        kinds: Which kinds of site. The default is every pool and activation, `"all"` adds `"max"`
            and `"mean"`, and a list of names takes just those.

    Returns:
        One entry for each pool and activation, with its shapes; none if there are none.

    Examples:
        >>> def model(x):
        ...     return max_pool(jax.nn.relu(x), 2, axes=0)
        >>> [(site.kind, site.output_shape) for site in find_sites(model, jnp.ones(6))]
        [('relu', (6,)), ('max_pool', (3,))]
    """
    check_callable(fn=fn)
    chosen = parse_kinds(kinds)
    everything = search(trace(fn, args, {}).program, chosen).everything
    if everything and all(found.is_differentiated for found in everything):
        raise ValueError(f"fn has already been differentiated. {WRAP_THE_LOSS}")
    return [found.site for found in everything]
