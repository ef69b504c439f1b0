"""What a program says of each site: where its features lie, and how it feeds the loss."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpool._hosts import control_flow, interpreter, jaxprs
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._sites.search import Block


class Setting(NamedTuple):
    """Fields of a site's `Row`."""

    feature_axis: int
    follows_a_product: bool
    ends: tuple[int, ...]


class _Features(NamedTuple):
    """The features lie along `axis` of an array of this `shape`.

    An array of another shape, such as a group normalisation's, passes this on unchanged.
    """

    shape: tuple[int, ...]
    axis: int
    is_of_a_product: bool = False
    awaits_a_bias: bool = False


class _Fact(NamedTuple):
    """What is known of one array."""

    features: _Features | None = None
    # Whether it depends on the floats in `argnums`, and on any other array.
    has_weights: bool = False
    has_data: bool = False
    # The sites that it depends on; and of those, the ones that reach it through no other site.
    sites: frozenset[int] = frozenset()
    last_sites: frozenset[int] = frozenset()


def _fact(value: Any) -> _Fact:
    """A program's constants arrive as they are."""
    return value if isinstance(value, _Fact) else _Fact(has_data=getattr(value, "ndim", 0) > 0)


def _joined(*values: Any) -> _Fact:
    features, weights, data, sites, last = zip(*map(_fact, (*values, _Fact())), strict=True)
    unions = (frozenset[int]().union(*sets) for sets in (sites, last))
    return _Fact(next(filter(None, features), None), any(weights), any(data), *unions)


def settings(
    block: Block, chosen: Collection[int], are_weights: Sequence[bool], loss_among: Any
) -> dict[int, Setting]:
    """For each chosen site. `are_weights` says which of the program's inputs are weights."""
    inputs: dict[int, tuple[_Fact, tuple[int, ...]]] = {}

    def follow(block: Block, facts: Sequence[Any]) -> list[Any]:
        def apply(place: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            found = block.sites.get(place)
            is_whole = found or jaxprs.marked_kind(eqn)
            if jaxprs.name_of(eqn) in control_flow.FOLLOWED and not is_whole:
                bodies = block.bodies.get(place) or map(Block, jaxprs.bodies(eqn))
                inside = [functools.partial(follow, body) for body in bodies]
                return control_flow.followed(eqn, inside, operands, _joined)
            fact = _joined(*operands)
            if found and (index := found.site.index) in chosen:
                inputs[index] = _fact(operands[found.operand]), found.site.input_shape
                fact = fact._replace(sites=fact.sites | {index}, last_sites=frozenset({index}))
            facts = list(map(_fact, operands))
            return [fact._replace(features=_features(eqn, facts, _shape(y))) for y in eqn.outvars]

        return interpreter.run(block.program, facts, apply)

    outputs = follow(block, [_Fact(has_weights=flag, has_data=not flag) for flag in are_weights])
    all_ends = sorted(_fact(loss_among(outputs)).last_sites)

    def setting(index: int, x: _Fact, shape: tuple[int, ...]) -> Setting:
        ends = tuple(end for end in all_ends if end == index or index in inputs[end][0].sites)
        if x.features is None or x.features.shape != shape:
            return Setting(-1, False, ends)
        return Setting(x.features.axis - len(shape), x.features.is_of_a_product, ends)

    return {index: setting(index, *pair) for index, pair in inputs.items()}


def _shape(var: jaxprs.Atom) -> tuple[int, ...]:
    return getattr(array_type(var), "shape", ())


def _features(eqn: Equation, facts: list[_Fact], shape: tuple[int, ...]) -> _Features | None:
    """Those of a result of `eqn`, which has that `shape`."""
    name, shapes = eqn.primitive.name, list(map(_shape, eqn.invars))
    if name == "conv_general_dilated":
        return _Features(shape, jaxprs.convolution_feature_axis(eqn))
    if name == "dot_general":
        pairs = zip(jaxprs.free_axes_of_product(eqn), facts, strict=True)
        weights = [axes for axes, fact in pairs if fact.has_weights and not fact.has_data]
        is_told = len(weights) == 1 and len(weights[0]) == 1
        axis = weights[0][0] if is_told else len(shape) - 1
        return _Features(shape, axis, is_of_a_product=True, awaits_a_bias=True) if shape else None

    known = [fact.features for fact in facts if fact.features]
    if not known:
        return None
    old = max(known, key=lambda each: (each.shape in shapes, each.shape == shape))
    if old.shape in shapes and name == "transpose":
        return old._replace(shape=shape, axis=eqn.params["permutation"].index(old.axis))
    if old.shape == shape and old.awaits_a_bias and name in ("add", "sub"):
        # A bias varies along the features alone. It tells them even if `argnums` holds the data.
        biases = (own for own, fact in zip(shapes, facts, strict=True) if not fact.features)
        axes = np.flatnonzero(np.array(next(biases, ())) != 1)
        return old._replace(axis=int(axes[0]), awaits_a_bias=False) if len(axes) == 1 else old
    if name != "reshape" and len(shape) == len(old.shape):
        return old._replace(shape=shape)
    # Other axes may be merged, split, added or dropped, if the elements before the features stay.
    place = math.prod(old.shape[: old.axis]), old.shape[old.axis], math.prod(old.shape)
    same = (i for i, n in enumerate(shape) if (math.prod(shape[:i]), n, math.prod(shape)) == place)
    return next((old._replace(shape=shape, axis=axis) for axis in same), old)
