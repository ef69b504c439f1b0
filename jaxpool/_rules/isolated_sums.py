"""Keeping a sum apart from the arithmetic after it, where a platform's compiler needs that.

Parts of a derivative are traced outside any `Operation`, where the platform is not known. There
they use this one, which is linear and its own transpose, and so holds at every order of derivative.
"""

import functools
from typing import Any

import jax
from jax import Array

from jaxpool._arguments.mode import replaceable
from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import LinearOperation
from jaxpool._windows.window import Window


def isolated_sum(window: Window, total: Array) -> Array:
    """`total` itself: a sum in a derivative, or a tangent whose transpose will be a sum."""
    return _isolated_sum(window.without_ids(), total)[0]


@LinearOperation.backward
def _isolated_sum(backend: Backend, window: Window, total: Array) -> list[Array]:
    return [backend.after_sum(total)]


@replaceable
def with_isolated_gradient(window: Window, x: Array) -> Array:
    """`x` itself, about to be broadcast and multiplied, so that its gradient is a sum."""
    return _identity(window.without_ids(), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _identity(window: Window, x: Array) -> Array:
    return x


@_identity.defjvp
def _isolated_tangent(window: Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _identity(window, *primals), isolated_sum(window, *tangents)
