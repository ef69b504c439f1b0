"""Finding the pools and activations in a traced program."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxpool._arguments import dtypes
from jaxpool._hosts import jaxprs, tracebacks
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._primitive.operation import Role, operation_of
from jaxpool._sites.kinds import (
    NAMED_ACTIVATIONS,
    ON_REQUEST,
    REDUCTIONS,
)
from jaxpool._sites.outline import outlined
from jaxpool._sites.zeros import has_gradient

_PRIMITIVE_KINDS = {"tanh": "tanh", "logistic": "sigmoid"}


@dataclasses.dataclass(frozen=True)
class Site:
    """A pool or an activation in a program.

    Attributes:
        index: Its place in program order, in which the body of a `scan` counts once. Only this
            field is unique.
        kind: `"max_pool"`, `"min_pool"` or `"sum_pool"` for a `lax.reduce_window`; otherwise the
            name of jaxpool's function, or of JAX's activation or reduction.
        is_jaxpool: Whether it is one of jaxpool's pools. Swapping changes this, and not `kind`.
        path: JAX's name stack, where Linen puts the module's path.
        source: `"file:line"` of the nearest caller outside JAX, Flax, Equinox, Keras, Haiku, Optax
            and jaxpool.
        input_shape: As the operation sees it, so with the axes of a `vmap` inside the program.
        output_shape: Likewise.

    Examples:
        >>> (site,) = find_sites(lambda x: max_pool(x, 2, axes=0), jnp.ones(6))
        >>> site.kind, site.is_jaxpool, site.input_shape, site.output_shape
        ('max_pool', True, (6,), (3,))
    """

    index: int
    kind: str
    is_jaxpool: bool
    path: str
    source: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"site {self.index}, the {self.kind} at {self.source}"


class Found(NamedTuple):
    """A site, and where it lies."""

    site: Site
    eqn: Equation
    # Which operand is the input.
    operand: int
    # The equations whose bodies hold it, outermost first.
    around: tuple[Equation, ...]
    # The traceback that its source comes from.
    traceback: Any

    def split(self, results: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The site's output, which is one array or a mean and a deviation; and then any indices."""
        if self.site.kind == "global_stats_pool":
            return tuple(results), []
        return results[0], list(results[1:])

    def output_type(self) -> Any:
        return self.split([var.aval for var in self.eqn.outvars])[0]


@dataclasses.dataclass
class Block:
    """A program, with the sites at each place in it, and the bodies there that hold sites."""

    program: Program
    sites: dict[int, Found] = dataclasses.field(default_factory=dict)
    bodies: dict[int, list["Block"]] = dataclasses.field(default_factory=dict)
    # All the sites in it, at any depth.
    everything: list[Found] = dataclasses.field(default_factory=list)


def search(program: Program, kinds: frozenset[str]) -> Block:
    return _Search(kinds).block(program, (), [])


class _Search:
    def __init__(self, kinds: frozenset[str]) -> None:
        self._kinds, self._count = kinds, 0
        self._caller = source_info_util.current().traceback

    def block(self, program: Program, around: tuple[Equation, ...], given: Sequence[bool]) -> Block:
        """`given` says which of the program's arguments are constant."""
        if self._kinds & ON_REQUEST:
            program = outlined(program)
        block, jaxpr = Block(program), jaxprs.jaxpr_of(program)
        constants = {id(var) for var, flag in zip(jaxpr.invars, given, strict=False) if flag}
        for place, eqn in enumerate(jaxpr.eqns):
            is_constant = [
                id(var) in constants or (isinstance(var, Literal) and np.ndim(var.val) == 0)
                for var in eqn.invars
            ]
            if eqn.primitive.name in jaxprs.KEEPING_CONSTANT and all(is_constant):
                constants.update(map(id, eqn.outvars))
            kind = _kind(eqn)
            if kind is not None:
                if kind in self._kinds and _is_site(eqn, kind, is_constant):
                    block.sites[place] = self._found(eqn, kind, around)
                    block.everything.append(block.sites[place])
            elif jaxprs.has_custom_rule(eqn):
                _check_custom_rule(jaxprs.bodies(eqn)[0])
            else:
                _check_is_readable(eqn)
                passed = is_constant if jaxprs.only_calls(eqn) else []
                inner = [self.block(b, (*around, eqn), passed) for b in jaxprs.bodies(eqn)]
                if sites := [found for body in inner for found in body.everything]:
                    block.bodies[place] = inner
                    block.everything += sites
        return block

    def _found(self, eqn: Equation, kind: str, around: tuple[Equation, ...]) -> Found:
        chain = (*around, eqn)
        if any(map(jaxprs.is_differentiated, chain)):
            raise _already_differentiated()
        chain_of_calls = [e.source_info.traceback for e in reversed(chain)]
        traceback = next(filter(tracebacks.line_in_trace, chain_of_calls), chain_of_calls[0])
        operand = _input_operand(eqn)
        site = Site(
            self._count,
            kind,
            jaxprs.marked_kind(eqn) is not None,
            "/".join(filter(None, (str(e.source_info.name_stack) for e in chain))),
            tracebacks.line_among([traceback], self._caller),
            eqn.invars[operand].aval.shape,
            eqn.outvars[0].aval.shape,
        )
        self._count += 1
        return Found(site, eqn, operand, around, traceback)


def _kind(eqn: Equation) -> str | None:
    if reduction := jaxprs.window_reduction(eqn):
        return reduction.kind
    name = jaxprs.jax_function(eqn)
    if name in NAMED_ACTIVATIONS:
        return name
    return (
        jaxprs.marked_kind(eqn) or jaxprs.run_name(eqn) or _PRIMITIVE_KINDS.get(eqn.primitive.name)
    )


def _input_operand(eqn: Equation) -> int:
    if jaxprs.marked_kind(eqn):
        return len(eqn.invars) - 1
    if jaxprs.run_name(eqn):
        # A reduction may read its mask first.
        return next((i for i, var in enumerate(eqn.invars) if has_gradient(var.aval)), 0)
    return jaxprs.operand_named(eqn, "x") if jaxprs.jit_name(eqn) else 0


def _is_site(eqn: Equation, kind: str, is_constant: list[bool]) -> bool:
    traceback = eqn.source_info.traceback
    if not eqn.invars or tracebacks.is_rehearsal(traceback):
        return False
    if kind in REDUCTIONS and not (
        eqn.outvars[0].aval.ndim and tracebacks.is_used_as_a_pool(traceback)
    ):
        return False
    is_ours = jaxprs.marked_kind(eqn) is not None
    # Flax and Keras count an average's divisor by pooling ones.
    if kind == "sum_pool" and not is_ours and is_constant[0]:
        return False
    return dtypes.is_float(eqn.invars[_input_operand(eqn)].aval.dtype)


def _already_differentiated() -> ValueError:
    return ValueError(
        "fn has already been differentiated. Wrap the loss, not its gradient: write "
        "jax.grad(swap_pools(loss)), not swap_pools(jax.grad(loss))."
    )


def _role(eqn: Equation) -> Role | None:
    if operation := operation_of(eqn.primitive):
        # Copying a mask's borders, for one, moves no floats.
        return operation.role if has_gradient(eqn.outvars[0].aval) else Role.MASK
    return Role.BACKWARD if jaxprs.is_gradient_of_a_pool(eqn) else None


def _check_is_readable(eqn: Equation) -> None:
    if _role(eqn) is Role.BACKWARD:
        raise _already_differentiated()
    if _role(eqn) is Role.FORWARD or jaxprs.hides_a_pool(eqn):
        raise ValueError(
            "fn pools inside a program that was exported or made a jaxpr beforehand, where the "
            "pool cannot be reached. Pass the Python function that it came from."
        )


def _check_custom_rule(program: Program) -> None:
    """What is inside a custom rule is no site. But an export is one, and so is a pool of ours that
    was traced without its mark."""
    for eqn in jaxprs.equations(program, skip=jaxprs.marked_kind):
        if _role(eqn) is Role.FORWARD or jaxprs.hides_a_pool(eqn):
            _check_is_readable(eqn)
