"""Rebuilding a `jit`, a loop or a branch, with functions in place of its bodies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import Equation

# Per site, values that go into a body and come out of it besides its own. A scan stacks them.
Extras = dict[int, Any]
_Outputs = tuple[list[Any], Extras]
Body = Callable[[Sequence[Any], Extras], _Outputs]

# Outside `jit`, JAX compiles each of these whole, and reuses that for the same body objects.
COMPILED_WHOLE = frozenset({"jit", "scan", "cond", "while"})


def _inlined(
    eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras
) -> _Outputs:
    def constrained(array: Any, sharding: Any) -> Any:
        # On an explicit mesh, an array's type already holds its sharding.
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        is_given = isinstance(sharding, jax.sharding.Sharding) and not is_explicit
        return lax.with_sharding_constraint(array, sharding) if is_given else array

    def placed(arrays: list[Any], key: str) -> list[Any]:
        return list(map(constrained, arrays, eqn.params.get(key, [None] * len(arrays))))

    results, extras = bodies[0](placed(operands, "in_shardings"), extras)
    return placed(results, "out_shardings"), extras


@functools.cache
def _defaults_per_operand() -> dict[str, tuple[Any]]:
    """The parameters of `jit` that have an entry for each operand, for one with no options."""
    (eqn,) = jax.make_jaxpr(jax.jit(lambda x: x + x))(1.0).eqns
    return {key: eqn.params[key] for key in ("in_shardings", "in_layouts", "donated_invars")}


def _jit(eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras) -> _Outputs:
    """With the same name, shardings, layouts and donation; but with extras, it is inlined."""
    if extras:
        return _inlined(eqn, bodies, operands, extras)
    old = eqn.params["jaxpr"]
    own = set(map(id, old.consts))
    # In JAX 0.10.2, the type of a mutable hijax value is not enough to trace with.
    pairs = zip(old.in_avals, operands, strict=True)
    types = [value if getattr(aval, "has_qdd", False) else aval for aval, value in pairs]
    body = traced = jax.make_jaxpr(lambda *operands: bodies[0](operands, {})[0])(*types)
    # Arrays that a hook closes over become operands, since they may be traced, or change.
    added = [array for array in traced.consts if id(array) not in own]

    def with_added(arrays: list[Any], *operands: Any) -> Any:
        pending = iter(arrays)
        consts = [array if id(array) in own else next(pending) for array in traced.consts]
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *operands)

    if added:
        body = jax.make_jaxpr(with_added)(added, *types)
    longer = {k: entry * len(added) + eqn.params[k] for k, entry in _defaults_per_operand().items()}
    return eqn.primitive.bind(*added, *operands, **eqn.params | longer | {"jaxpr": body}), {}


def _checkpoint(
    eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras
) -> _Outputs:
    params = getattr(jaxprs.class_based_operation(eqn), "params", eqn.params)
    prevent_cse = bool(np.any(params.get("prevent_cse", True)))
    saving = jax.checkpoint(bodies[0], policy=params["policy"], prevent_cse=prevent_cse)
    return saving(operands, extras)


def scan_operands(eqn: Equation, operands: list[Any]) -> tuple[list[Any], ...]:
    """Those that every step reads, the first carry, and those that are taken row by row."""
    params = eqn.params
    if "ft_in" in params:
        return tuple(map(list, params["ft_in"].update(operands).unpack()))
    first, stop = params["num_consts"], params["num_consts"] + params["num_carry"]
    return operands[:first], operands[first:stop], operands[stop:]


def _scan(eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras) -> _Outputs:
    fixed, carried, stacked = scan_operands(eqn, operands)

    def step(carry: list[Any], row: Any) -> Any:
        results, extras = bodies[0]([*fixed, *carry, *row[0]], row[1])
        return results[: len(carry)], (results[len(carry) :], extras)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carried, (stacked, extras) = lax.scan(step, carried, (stacked, extras), **options)
    return [*carried, *stacked], extras


def _scan3(eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras) -> _Outputs:
    """A scan under `jax_scan3`, which keeps its carry in refs. It has no reverse mode."""
    params = eqn.params["_prim"].params
    stacked = {i: operand for i, operand in enumerate(operands) if params["extensives"][i]}

    def step(_: None, row: dict[int, Any]) -> Any:
        return None, bodies[0]([row.get(*pair) for pair in enumerate(operands)], {})[0]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    return lax.scan(step, None, stacked, **options)[1], {}


def _cond(eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras) -> _Outputs:
    if jaxprs.depends_on_platform(eqn):
        # `lax.platform_dependent`: a branch may not compile for the other platforms.
        pairs = zip(eqn.params["branches_platforms"], bodies, strict=True)
        by_platform = {name: body for names, body in pairs for name in names or ["default"]}
        return lax.platform_dependent(operands[1:], extras, **by_platform)
    return lax.switch(operands[0], bodies, operands[1:], extras)


def while_parts(
    eqn: Equation, bodies: Sequence[Callable[[list[Any]], list[Any]]], operands: list[Any]
) -> tuple[Callable[..., Any], Callable[..., list[Any]], list[Any]]:
    """`flags = goes_on(carry)`; `advance(carry, flags)`, the next carry; and the first carry."""
    first = eqn.params["cond_nconsts"]
    stop = first + eqn.params["body_nconsts"]

    def advance(carry: list[Any], flags: Any) -> list[Any]:
        results = bodies[1]([*operands[first:stop], *carry])
        if flags is True:
            return results
        # Under `vmap`, each example has its own condition, along the leading axes. In a
        # `shard_map`, each device may have its own.
        return [
            lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lambda carry: bodies[0]([*operands[:first], *carry])[0], advance, operands[stop:]


def _while(eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras) -> _Outputs:
    goes_on, advance, first = while_parts(eqn, [_without_extras(body) for body in bodies], operands)
    has_one_flag = not eqn.params["cond_jaxpr"].out_avals[0].ndim

    def step(carry: list[Any]) -> list[Any]:
        return advance(carry, has_one_flag or goes_on(carry))

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, first), {}


def _without_extras(body: Body) -> Callable[[list[Any]], list[Any]]:
    return lambda operands: body(operands, {})[0]


def _shard_map(
    eqn: Equation, bodies: Sequence[Body], operands: list[Any], extras: Extras
) -> _Outputs:
    mapped = jax.shard_map(
        lambda *operands: tuple(bodies[0](operands, {})[0]),
        axis_names=eqn.params["newly_manual_axes"],
        **{key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")},
    )
    return list(mapped(*operands)), {}


FOLLOWED = frozenset({*jaxprs.CALLS, "checkpoint", "scan", "cond", "shard_map"})


def followed(eqn: Equation, bodies: Sequence[Any], facts: list[Any], join: Any) -> list[Any]:
    """What is known of the results, from `facts` on the operands. `join` merges alternatives.

    Each of `bodies` maps such facts as well. That of a `scan` is followed for two steps.
    """
    if eqn.primitive.name == "cond":
        return list(map(join, *(body(facts[1:]) for body in bodies)))
    if eqn.primitive.name == "scan":
        fixed, carried, stacked = scan_operands(eqn, facts)
        facts = [*fixed, *map(join, carried, bodies[0](facts)), *stacked]
    return bodies[0](facts)


# `scan3`, `while` and `shard_map` carry no extras.
REBUILDERS = dict.fromkeys(jaxprs.CALLS, _inlined) | {
    "jit": _jit,
    "checkpoint": _checkpoint,
    "scan": _scan,
    "scan3": _scan3,
    "cond": _cond,
    "while": _while,
    "shard_map": _shard_map,
}
