"""Recognising pools and activations, in a traced program or in a model that is running."""

import dataclasses
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxpool._arguments import dtypes
from jaxpool._hosts import activations, jaxprs, names, tracebacks
from jaxpool._hosts.jaxprs import Equation, PrimitiveCall, Program, array_type
from jaxpool._hosts.names import NameStack
from jaxpool._pools.marks import Declaration
from jaxpool._primitive.operation import Role, operation_of
from jaxpool._sites.kinds import REDUCTIONS, declaration
from jaxpool._sites.outline import CORES, outlined
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored
from jaxpool._windows.window import Window

_PRIMITIVE_KINDS = {"tanh": "tanh", "logistic": "sigmoid"}


@dataclasses.dataclass(frozen=True)
class Site(metaclass=Stored):
    """A pool or an activation in a program.

    Attributes:
        index: Its place in program order, in which the body of a `scan` counts once. Only this
            field is unique.
        kind: `"max_pool"`, `"min_pool"` or `"sum_pool"` for a `lax.reduce_window`; otherwise the
            name of jaxpool's function, or of JAX's activation or reduction.
        is_jaxpool: Whether it is one of jaxpool's pools. Swapping changes this, and not `kind`.
        path: The Linen, NNX, Equinox or Haiku module that it is in, as in `"ResNet/blocks/3"`, with
            any `jax.named_scope` around it.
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


class Position(NamedTuple):
    """What lies around an operation. Each tuple goes from the outermost inwards."""

    name_stacks: tuple[NameStack, ...] = ()
    tracebacks: tuple[Any, ...] = ()
    # The names of the primitives whose bodies hold it, and their lengths if they are scans.
    holders: tuple[tuple[str, int | None], ...] = ()

    def at(self, name_stack: NameStack, traceback: Any) -> "Position":
        """With the name stack and the traceback of one more operation."""
        return self._replace(
            name_stacks=(*self.name_stacks, name_stack),
            tracebacks=(*self.tracebacks, traceback),
        )

    def inside(self, holder: str, length: int | None = None) -> "Position":
        return self._replace(holders=(*self.holders, (holder, length)))


class Found(NamedTuple):
    """A site, and where it lies."""

    site: Site
    position: Position
    # The traceback that its source comes from.
    traceback: Any
    input_type: Any
    result_types: list[Any]
    # A site that is recognised as it runs, such as a GELU, has no equation.
    traced_as: Equation | None = None
    # Which operand is the input.
    operand: int = 0

    @property
    def eqn(self) -> Equation:
        assert self.traced_as is not None
        return self.traced_as

    @property
    def declaration(self) -> Declaration:
        return declaration(self.site.kind)

    def split(self, results: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The site's output, which is one array or a tuple of its values; and then any indices."""
        count = self.declaration.values
        return tuple(results[:count]) if count > 1 else results[0], list(results[count:])

    def output_type(self) -> Any:
        return self.split(self.result_types)[0]

    @property
    def is_differentiated(self) -> bool:
        return names.is_differentiated(self.position.name_stacks)

    def foreign_window(self) -> dict[str, Any] | None:
        """The window arguments of another library's pool, if jaxpool's pools take them."""
        reduction = jaxprs.window_reduction(self.eqn)
        if reduction is None or reduction.arguments is None:
            return None
        try:
            Window.parse(self.site.input_shape, **reduction.arguments)
        except (TypeError, ValueError):
            return None
        return reduction.arguments


@dataclasses.dataclass
class Block:
    """A program, with the sites at each place in it, and the bodies there that hold sites."""

    program: Program
    sites: dict[int, Found] = dataclasses.field(default_factory=dict)
    bodies: dict[int, list["Block"]] = dataclasses.field(default_factory=dict)
    # All the sites in it, at any depth.
    everything: list[Found] = dataclasses.field(default_factory=list)


def search(program: Program, kinds: frozenset[str]) -> Block:
    return SiteFinder(kinds).in_program(program, Position(), ())


class SiteFinder:
    """Finds the sites of one call, and numbers them in the order in which it meets them."""

    def __init__(self, kinds: frozenset[str]) -> None:
        self.kinds, self.sites = kinds, list[Site]()
        self._caller = source_info_util.current().traceback
        # A GELU is outlined for `"tanh"` too, so that the tanh in it is not taken for a site.
        self.outlines = (kinds & REDUCTIONS) | ({"gelu"} if kinds & {"gelu", "tanh"} else set())
        self._clues = {_ANY_SITE, *(core for name in self.outlines for core in CORES[name])}

    def may_find_a_site(self, eqn: PrimitiveCall) -> bool:
        """A quick test, at any depth."""
        return not self._clues.isdisjoint(_clues(eqn))

    def in_program(self, program: Program, position: Position, constants: Collection[int]) -> Block:
        """`constants` has the `id` of each input of `program` that is a broadcast number."""
        is_differentiated = names.is_differentiated(position.name_stacks)
        block = Block(outlined(program, self.outlines, is_differentiated=is_differentiated))
        constants = set(constants)
        for place, eqn in enumerate(jaxprs.as_part(block.program).eqns):
            is_constant = [
                id(var) in constants or (isinstance(var, Literal) and np.ndim(var.val) == 0)
                for var in eqn.invars
            ]
            if eqn.primitive.name in jaxprs.KEEPING_CONSTANT and all(is_constant):
                constants.update(map(id, eqn.outvars))
            if not self.may_find_a_site(eqn):
                continue
            here = position.at(eqn.source_info.name_stack, eqn.source_info.traceback)
            if kind := _kind(eqn, here):
                if found := self._in_equation(kind, eqn, here, is_constant):
                    block.sites[place] = found
                    block.everything.append(found)
            elif jaxprs.has_custom_rule(eqn):
                _check_custom_rule(jaxprs.bodies(eqn)[0])
            else:
                _check_is_readable(eqn)
                inner = self._in_bodies(eqn, here, is_constant)
                if sites := [found for body in inner for found in body.everything]:
                    block.bodies[place] = inner
                    block.everything += sites
        return block

    def _in_bodies(self, eqn: Equation, position: Position, is_constant: list[bool]) -> list[Block]:
        inside, blocks = position.inside(jaxprs.name_of(eqn), jaxprs.scan_length(eqn)), []
        flags = is_constant if jaxprs.only_calls(eqn) else []
        for body in jaxprs.bodies(eqn):
            pairs = zip(jaxprs.as_part(body).invars, flags, strict=False)
            blocks.append(self.in_program(body, inside, [id(var) for var, flag in pairs if flag]))
        return blocks

    def _in_equation(
        self, kind: str, eqn: Equation, position: Position, is_constant: list[bool]
    ) -> Found | None:
        is_ours = jaxprs.marked_kind(eqn) is not None
        if not eqn.invars:
            return None
        # Flax, Keras and Haiku count an average's divisor by pooling ones.
        if jaxprs.is_window_reduction(eqn) and not declaration(kind).picks and is_constant[0]:
            return None
        if kind in REDUCTIONS and not (
            array_type(eqn.outvars[0]).ndim
            and tracebacks.is_used_as_a_pool(eqn.source_info.traceback)
        ):
            return None
        operand, results = _input_operand(eqn), [var.aval for var in eqn.outvars]
        found = self.add(kind, position, eqn.invars[operand].aval, results, is_ours=is_ours)
        return found and found._replace(traced_as=eqn, operand=operand)

    def add(
        self, kind: str, position: Position, x: Any, results: list[Any], *, is_ours: bool = False
    ) -> Found | None:
        """The next site, for an operation of `kind` on input of type `x`; `None` if it is none."""
        if (
            kind not in self.kinds
            or not dtypes.is_float(x.dtype)
            or names.is_in_a_backward_pass(position.name_stacks)
            or any(map(tracebacks.is_rehearsal, position.tracebacks))
        ):
            return None
        outwards = position.tracebacks[::-1]
        traceback = next(filter(tracebacks.line_in_trace, outwards), outwards[0])
        path, line = names.path(position.name_stacks), tracebacks.line_among(outwards, self._caller)
        site = Site(len(self.sites), kind, is_ours, path, line, x.shape, results[0].shape)
        self.sites.append(site)
        return Found(site, position, traceback, x, results)


def _kind(eqn: Equation, position: Position) -> str | None:
    if reduction := jaxprs.window_reduction(eqn):
        return reduction.kind
    # A derivative changes an activation's program. No tool changes such a site, so a name will do.
    is_differentiated = names.is_differentiated(position.name_stacks)
    if name := (activations.claimed_name if is_differentiated else activations.verified_name)(eqn):
        return name
    return (
        jaxprs.marked_kind(eqn)
        or jaxprs.outlined_name(eqn)
        or _PRIMITIVE_KINDS.get(eqn.primitive.name)
    )


def _input_operand(eqn: Equation) -> int:
    if jaxprs.marked_kind(eqn):
        return len(eqn.invars) - 1
    return activations.input_operand(eqn)


# A *clue* is the name of a primitive, or this for whatever is a site, or may hide one.
_ANY_SITE = "any site"
_clues_by_body: weakref.WeakKeyDictionary[Program, frozenset[str]] = weakref.WeakKeyDictionary()


def _clues(eqn: PrimitiveCall) -> frozenset[str]:
    name = eqn.primitive.name
    if (
        jaxprs.is_class_based(eqn)
        or jaxprs.outlined_name(eqn)
        or jaxprs.marked_kind(eqn)
        or activations.claimed_name(eqn)
        or name.startswith(("reduce_window", "call_exported", *_PRIMITIVE_KINDS))
        or operation_of(eqn.primitive)
    ):
        return frozenset({_ANY_SITE})
    return frozenset({name}).union(*map(_clues_in_body, jaxprs.bodies(eqn)))


def _clues_in_body(body: Program) -> frozenset[str]:
    if body not in _clues_by_body:
        _clues_by_body[body] = frozenset().union(*map(_clues, jaxprs.as_part(body).eqns))
    return _clues_by_body[body]


def out_of_sight() -> ValueError:
    return ValueError(
        "fn pools inside a program that was exported or made a jaxpr beforehand, where the "
        "pool cannot be reached. Pass the Python function that it came from."
    )


def _check_is_readable(eqn: Equation) -> None:
    """Refuse an export that pools, and a pool of ours that was traced without its mark."""
    operation = operation_of(eqn.primitive)
    # An operation that gives no floats only prepares a mask.
    is_pool = operation and operation.role is Role.FORWARD and has_gradient(eqn.outvars[0].aval)
    if is_pool or jaxprs.hides_a_pool(eqn):
        raise out_of_sight()


def _check_custom_rule(program: Program) -> None:
    """What is inside a user's custom rule is no site. But exports and our pools have rules too."""
    for eqn in jaxprs.equations(program, skip=jaxprs.marked_kind):
        _check_is_readable(eqn)
