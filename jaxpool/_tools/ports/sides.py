"""A torch function and a JAX function, each run on NumPy arrays in torch's layout."""

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._arguments import checks, dtypes
from jaxpool._sites.calls import Call, Traced, trace
from jaxpool._sites.zeros import has_gradient
from jaxpool._tools.ports.recording import Node, jax_nodes, run_watched, torch_nodes


class Evaluation(NamedTuple):
    outputs: list[np.ndarray]
    # Maps a cotangent for each output to the input's gradient. Integer outputs are ignored.
    gradient: Callable[[list[np.ndarray]], np.ndarray]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def as_numpy(x: Any) -> np.ndarray:
    if checks.is_traced(x):
        raise TypeError(f"x must be concrete, got {x}. Jit jax_fn, not the comparison.")
    x = _from_tensor(x) if _is_tensor(x) else np.array(x)
    if not dtypes.is_float(x.dtype) or x.dtype.itemsize not in (2, 4, 8):
        raise TypeError(f"x must hold floats, got dtype {x.dtype}. Pass x.astype('float32').")
    if x.dtype == np.float64 and jnp.result_type(float) != np.float64:
        raise TypeError(
            "x is float64, which JAX would round to float32. Pass x.astype('float32'), or call "
            "jax.config.update('jax_enable_x64', True)."
        )
    if not x.size:
        raise ValueError(f"x of shape {x.shape} is empty, so any two would agree. Pass real data.")
    return x


@contextlib.contextmanager
def _in_full_precision(backends: Any) -> Iterator[None]:
    """Turn off TF32, with which torch by default convolves float32 on a GPU in 10 bits."""
    # torch 2.9 renamed the setting, and refuses to read the old one once the new one is set.
    if hasattr(backends, "fp32_precision"):
        setting: tuple[str, Any] = ("fp32_precision", "ieee")
        holders = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    else:
        setting, holders = ("allow_tf32", False), [backends.cuda.matmul, backends.cudnn]
    name, full = setting
    with contextlib.ExitStack() as stack:
        for holder in holders:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, full)
        yield


class TorchSide:
    def __init__(self, fn: Callable[..., Any], x: Any) -> None:
        try:
            self._torch = importlib.import_module("torch")
        except ImportError as error:
            raise ImportError(
                "compare_with_torch needs torch, which jaxpool does not install. Run: pip install "
                "torch"
            ) from error
        self._fn = fn
        weights = list(fn.parameters()) if isinstance(fn, self._torch.nn.Module) else []
        self._device = next((t.device for t in (*weights, x) if _is_tensor(t)), "cpu")

    def _tensor(self, array: np.ndarray, dtype: Any) -> Any:
        return self._torch.tensor(array.astype(float), device=self._device).to(dtype)

    def nodes(self, x: np.ndarray) -> tuple[list[Node], tuple[Node, ...]]:
        """Record a call: all of its nodes, and those that it returns."""
        torch = self._torch
        leaf = self._tensor(x, getattr(torch, x.dtype.name)).requires_grad_()
        # Without gradients some layers use other kernels, which round unlike those of `evaluate`.
        with torch.enable_grad(), _in_full_precision(torch.backends):
            return torch_nodes(torch, copy.deepcopy(self._fn), leaf.clone(), _from_tensor)

    def evaluate(self, x: np.ndarray) -> Evaluation:
        torch = self._torch
        leaf = self._tensor(x, getattr(torch, x.dtype.name)).requires_grad_()
        with torch.enable_grad(), _in_full_precision(torch.backends):
            # An in-place layer may not write to a leaf.
            outputs = jax.tree.leaves(copy.deepcopy(self._fn)(leaf.clone()))
        if not outputs or not all(map(_is_tensor, outputs)):
            raise TypeError(f"torch_fn must return a tensor or a tuple of them, got {outputs!r}.")

        def gradient(cotangents: list[np.ndarray]) -> np.ndarray:
            pairs = zip(outputs, cotangents, strict=True)
            moving = {y: self._tensor(grad, y.dtype) for y, grad in pairs if y.requires_grad}
            if not moving:
                return np.zeros_like(x)
            with _in_full_precision(torch.backends):
                (grad,) = torch.autograd.grad(
                    [*moving], leaf, [*moving.values()], allow_unused=True
                )
            return np.zeros_like(x) if grad is None else _from_tensor(grad)

        return Evaluation(list(map(_from_tensor, outputs)), gradient)


@jax.custom_jvp
def _replaced(y: Any, value: Any) -> Any:
    """`value`, with the gradient of `y`."""
    return value


_replaced.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class JaxSide(NamedTuple):
    fn: Callable[..., Any]
    channels_last: bool

    def _moved(self, a: Any, source: int, target: int) -> Any:
        a = jnp.asarray(a)
        return jnp.moveaxis(a, source, target) if self.channels_last and a.ndim > 2 else a

    def _outputs(self, x: Any) -> list[Any]:
        # By default, a GPU or TPU multiplies with fewer bits.
        with jax.default_matmul_precision("highest"):
            result = Call(self.fn, [self._moved(x, 1, -1)], {}).run()
        return [self._moved(y, -1, 1) for y in jax.tree.leaves(result)]

    def evaluate(self, x: np.ndarray) -> Evaluation:
        def gradient(cotangents: list[np.ndarray]) -> np.ndarray:
            def weighted(x: Any) -> Any:
                pairs = zip(self._outputs(x), cotangents, strict=True)
                terms = (jnp.sum(y * grad.astype(y.dtype)) for y, grad in pairs if has_gradient(y))
                return sum(terms, 0.0)

            return np.asarray(jax.grad(weighted)(x))

        return Evaluation(list(map(np.asarray, self._outputs(x))), gradient)

    def traced(self, x: np.ndarray) -> "TracedSide | None":
        """Trace and record a call; `None` if the function needs concrete values."""
        given = self._moved(x, 1, -1)
        try:
            with jax.default_matmul_precision("highest"):
                traced = trace(self.fn, [jax.ShapeDtypeStruct(given.shape, given.dtype)], {})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return None
        return TracedSide(traced, jax_nodes(traced.program, given), self.channels_last)


class TracedSide(NamedTuple):
    traced: Traced
    nodes: list[Node]
    channels_last: bool

    def with_values(self, values: dict[int, np.ndarray]) -> JaxSide:
        """The same function, where each result numbered in `values` is replaced."""

        def replace(number: int, chain: Any, operands: Any, y: Any) -> Any:
            return _replaced(y, values[number].astype(y.dtype)) if number in values else y

        def fn(x: Any) -> Any:
            return self.traced.unflatten(run_watched(self.traced.program, x, replace))

        return JaxSide(fn, self.channels_last)
