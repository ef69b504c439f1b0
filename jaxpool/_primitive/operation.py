"""The steps of a rule, as JAX primitives.

A rule writes each of its steps as a function of a `Backend`. `Operation` makes that function one
JAX primitive, and the back end is chosen when the program is compiled, so one trace or export
serves every platform. JAX does not look inside a primitive, so what a rule saves for its backward
pass is exactly the operands that it names.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxpool._arguments.dtypes import allowing_types
from jaxpool._arguments.mode import in_mode, replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.cpu.loops import CPU, EXPORTED_CPU, SAFE_ON_CPU, SHARDED_CPU
from jaxpool._backends.gpu import GPU, SHARDED_GPU
from jaxpool._backends.interface import Backend
from jaxpool._backends.tpu import TPU
from jaxpool._primitive.placement import placed_alike, placed_as
from jaxpool._windows.window import Window

RuleStep = Callable[..., Sequence[Array]]


def backend_for(platform: str | None, devices: int | None) -> Backend:
    """A `platform` of `None` has no back end of its own. `devices` of `None` are not known yet."""
    if platform == "cpu":
        return EXPORTED_CPU if devices is None else CPU if devices == 1 else SHARDED_CPU
    return TPU if platform == "tpu" else GPU if devices == 1 else SHARDED_GPU


@replaceable
def inline_backend() -> Backend | None:
    """The back end whose loops are traced in place of the primitives. Usually there is none."""
    return None


def _devices_sharing(module: Any) -> int | None:
    """Over how many devices the compiler may spread an operation of the `module` being lowered."""
    context = module.axis_context
    if hasattr(context, "mesh"):
        # Inside `shard_map`, along each axis that is not manual.
        sizes = (n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes)
        devices = math.prod(sizes)
    else:
        devices = getattr(context, "num_devices", 1)
    # An export for one device may be called on sharded arrays.
    return None if devices == 1 and module.lowering_parameters.for_export else devices


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static in one use of an operation."""

    window: Window
    options: tuple[tuple[str, Any], ...]
    # Which operands are `None`, and whether the window's ids follow them.
    structure: Any

    def arguments(self, arrays: Sequence[Any]) -> tuple[Window, tuple[Any, ...]]:
        """The window, with its ids, and the operands."""
        operands, ids = self.structure.unflatten(arrays)
        return self.window if ids is None else Window(self.window.slides, ids), operands

    def __repr__(self) -> str:
        return " ".join(map(str, [*self.window.slides, *(f"{k}={v}" for k, v in self.options)]))


class Role(enum.Enum):
    """What an operation is a part of, for the tools that read a traced program."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    MASK = enum.auto()


_BY_PRIMITIVE: dict[Primitive, "Operation"] = {}


def operation_of(primitive: Primitive) -> "Operation | None":
    return _BY_PRIMITIVE.get(primitive)


class Operation:
    """`step(backend, window, *operands, **options)`, which returns a list of arrays.

    Call it without the back end. The operands have one rank, and all but the first may be `None`
    or a scalar, or broadcast along the axes that are not pooled. The options are static.

    Its derivative is JAX's own, of the portable back end, unless `define_tangents` gives another.
    """

    @classmethod
    def forward(cls, step: RuleStep) -> Self:
        return cls(step, Role.FORWARD)

    @classmethod
    def backward(cls, step: RuleStep) -> Self:
        """For a step of a derivative, in either mode."""
        return cls(step, Role.BACKWARD)

    @classmethod
    def on_masks(cls, step: RuleStep) -> Self:
        return cls(step, Role.MASK)

    def __init__(self, step: RuleStep, role: Role) -> None:
        self._step, self.role = step, role
        self._ties: Callable[..., Array] | None = None
        self._tangents: Callable[..., Any] | None = None
        self._portable = jax.jit(functools.partial(self._run, SAFE_ON_CPU), static_argnames="call")

        self.primitive = primitive = Primitive(f"jaxpool{step.__name__}")
        _BY_PRIMITIVE[primitive] = self
        primitive.multiple_results = True
        self._compiled = jax.disable_jit(False)(jax.jit(primitive.bind, static_argnames="call"))
        primitive.def_impl(self._eagerly)
        primitive.def_abstract_eval(self._result_types)
        for platform in (None, "cpu", "tpu"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        batching.fancy_primitive_batchers[primitive] = self._batched
        ad.primitive_jvps[primitive] = self._jvp

    def __call__(self, window: Window, *operands: Any, **options: Any) -> list[Array]:
        arrays, structure = jax.tree.flatten((operands, window.ids))
        call = _Call(window.without_ids(), tuple(sorted(options.items())), structure)
        if backend := inline_backend():
            return self._run(backend, *placed_alike(*arrays), call=call)
        return self.primitive.bind(*placed_alike(*arrays), call=call)

    def define_tangents(self, tangents: Callable[..., Any]) -> Callable[..., Any]:
        """`tangents(window, tangents, operands, results, **options)` lists the tangents of the
        results that are floats, which come first. An operand that stands still has `None`."""
        self._tangents = tangents
        return tangents

    def define_ties(self, ties: Callable[..., Array]) -> Callable[..., Array]:
        """`ties(window, *operands, **options)` says which of the extrema have several winners."""
        self._ties = ties
        return ties

    def ties(self, arrays: Sequence[Array], *, call: _Call) -> Array | None:
        """For the operands and parameters of an equation; `None` unless it finds extrema."""
        if self._ties is None:
            return None
        window, operands = call.arguments(arrays)
        return self._ties(window, *operands, **dict(call.options))

    def _eagerly(self, *arrays: Array, call: _Call) -> list[Array]:
        finds_nan, finds_inf = jax.debug_nans.value, jax.debug_infs.value
        if not (finds_nan or finds_inf):
            return self._compiled(*arrays, call=call)
        # On a bad result, JAX runs a `jit` again without compiling it, which would lead back here.
        with jax.debug_nans(False), jax.debug_infs(False):
            results = self._compiled(*arrays, call=call)
            for name, is_sought, test in (
                ("nan", finds_nan, jnp.isnan),
                ("inf", finds_inf, jnp.isinf),
            ):
                if is_sought and any(test(result).any() for result in results):
                    raise FloatingPointError(
                        f"invalid value ({name}) encountered in {self.primitive.name}"
                    )
        return results

    def _lower(self, platform: str | None, context: Any, *values: Any, call: _Call) -> Any:
        backend = backend_for(platform, _devices_sharing(context.module_context))
        # JAX will not flatten or index an array whose type is sharded, even over one device.
        if any(any(aval.sharding.spec) for aval in context.avals_in):
            backend = dataclasses.replace(backend, flattens=False, gathers_quickly=False)
        run = functools.partial(self._run, backend)
        with allowing_types(context.avals_in), in_mode(None):
            return mlir.lower_fun(run, multiple_results=True)(context, *values, call=call)

    def _run(self, backend: Backend, *arrays: Array, call: _Call) -> list[Array]:
        arrays = tuple(not_folded(a) if a.dtype == bool else a for a in arrays)
        window, operands = call.arguments(arrays)
        return list(self._step(backend, window, *operands, **dict(call.options)))

    def _result_types(self, *types: Any, call: _Call) -> list[Any]:
        with allowing_types(types), in_mode(None):
            traced = jax.make_jaxpr(functools.partial(self._portable, call=call))(*types)
        return [aval.strip_weak_type() for aval in traced.out_avals]

    def _batched(self, batch: Any, arrays: Any, dims: Any, *, call: _Call) -> tuple[Any, Any]:
        if all(dim is None for dim in dims):
            results = self.primitive.bind(*arrays, call=call)
            return results, [None] * len(results)

        def in_front(array: Array, dim: int | None) -> Array:
            return batching.bdim_at_front(array, dim, batch.size, batch.explicit_mesh_axis)

        def of_the_new_rank(array: Array, dim: int | None) -> Array:
            moved = array if dim is None else in_front(array, dim)
            if jnp.ndim(array) == (dim is not None):
                return moved if dim is None else jnp.expand_dims(moved, range(1, first.ndim))
            return jnp.expand_dims(moved, 0) if dim is None else moved

        first = in_front(arrays[0], dims[0])
        rest = map(of_the_new_rank, arrays[1:], dims[1:])
        call = dataclasses.replace(call, window=call.window.shifted())
        results = self.primitive.bind(first, *rest, call=call)
        # A result that depends on shared operands alone has their length of 1 along the new axis.
        out_dims = [0 if result.shape[0] == batch.size else None for result in results]
        pairs = zip(results, out_dims, strict=True)
        return [result if dim == 0 else result.squeeze(0) for result, dim in pairs], out_dims

    def _jvp(self, primals: Any, tangents: Any, *, call: _Call) -> tuple[Any, Any]:
        results = self.primitive.bind(*primals, call=call)
        if self._tangents is None:
            return results, self._portable_tangents(primals, tangents, call)
        given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
        (_, tangents), (window, operands) = map(call.arguments, (given, primals))
        moved = self._tangents(window, tangents, operands, results, **dict(call.options))
        still = (ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results[len(moved) :])
        return results, [*moved, *still]

    def _portable_tangents(self, primals: Any, tangents: Any, call: _Call) -> list[Array]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def run(*moved: Array) -> list[Array]:
            given = dict(zip(moving, moved, strict=True))
            return self._portable(*(given.get(i, x) for i, x in enumerate(primals)), call=call)

        return jax.jvp(run, [primals[i] for i in moving], [tangents[i] for i in moving])[1]


class LinearOperation(Operation):
    """An operation with one result, which is linear in the first operand."""

    def __init__(self, step: RuleStep, role: Role) -> None:
        super().__init__(step, role)
        self._transpose = self._when_differentiated = self
        ad.primitive_transposes[self.primitive] = self._transposed

    def is_transpose_of(self, other: "LinearOperation") -> None:
        """Without this, an operation is its own transpose."""
        self._transpose, other._transpose = other, self

    def when_differentiated_use(self, other: "LinearOperation") -> None:
        """`other` is the same map, computed in a way that suits training."""
        self._when_differentiated, other._transpose = other, self._transpose

    def _jvp(self, primals: Any, tangents: Any, *, call: _Call) -> tuple[Any, Any]:
        bind = functools.partial(self._when_differentiated.primitive.bind, call=call)
        parts = []
        if not isinstance(tangents[0], ad.Zero):
            parts += bind(tangents[0], *primals[1:])
        if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
            held = ad.Zero(jax.typeof(primals[0]).to_tangent_aval())
            parts += self._portable_tangents(primals, [held, *tangents[1:]], call)
        return bind(*primals), [functools.reduce(lax.add, parts)]

    def _transposed(self, grads: Any, linear: Any, *rest: Array, call: _Call) -> list[Any]:
        if isinstance(grads[0], ad.Zero):
            return [None] * (1 + len(rest))
        (grad,) = self._transpose.primitive.bind(grads[0], *rest, call=call)
        return [placed_as(grad, linear.aval), *[None] * len(rest)]
