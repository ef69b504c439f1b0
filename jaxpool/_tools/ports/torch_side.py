"""Running the torch function of a comparison on NumPy arrays."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpool._tools.ports.inputs import Inputs, float_positions, from_tensor, is_tensor
from jaxpool._tools.ports.outputs import Keys, flatten, output_name
from jaxpool._tools.ports.recording import Node, TorchRecorder
from jaxpool._tools.ports.torch_state import Undo, intercepting, tensors_in

# By dtype, the relative size of the noise that stands for rounding. It is well above one rounding,
# since a long sum collects many.
_NOISE = {"float64": 1e-10, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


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


def _uncompiled(torch: Any) -> Any:
    """A context in which `torch.compile` does nothing, so that each operation can be seen."""
    can_be_compiled = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if can_be_compiled else contextlib.nullcontext()


def _with_noise(torch: Any, seed: int | None) -> Any:
    """A context in which each new float tensor, and its gradient, is multiplied by nearly 1."""
    if seed is None:
        return contextlib.nullcontext()
    generator = torch.Generator().manual_seed(seed)

    def run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        y = operation(*args, **kwargs)
        size = _NOISE.get(str(y.dtype).removeprefix("torch.")) if is_tensor(y) else None
        if size is None or y.layout != torch.strided:
            return y
        # A view or an in-place result rounds nothing new, and must go on sharing its memory.
        operands = (t for t in tensors_in((args, kwargs)) if t.layout == torch.strided)
        if y.untyped_storage().data_ptr() in [t.untyped_storage().data_ptr() for t in operands]:
            return y
        noise = torch.randn(y.shape, generator=generator, dtype=y.dtype, device="cpu").to(y.device)
        # The ones of a mask are exact. Noise in them would be magnified by `(1 - mask) * -1e9`.
        return y * (1 + size * noise * (y.abs() != 1))

    return intercepting(torch, run)


class TorchSide:
    """Each call starts from the same state, and leaves it as it was."""

    def __init__(self, fn: Callable[..., Any], given: Sequence[Any]) -> None:
        try:
            self._torch = importlib.import_module("torch")
        except ImportError as error:
            raise ImportError(
                "compare_with_torch needs torch, which jaxpool does not install. Run: pip install "
                "torch"
            ) from error
        self._fn = fn
        weights = list(fn.parameters()) if isinstance(fn, self._torch.nn.Module) else []
        self._device = next((t.device for t in (*weights, *given) if is_tensor(t)), "cpu")

    def _tensor(self, array: np.ndarray) -> Any:
        if array.dtype == jnp.bfloat16:
            return self._tensor(array.astype(np.float32)).bfloat16()
        return self._torch.tensor(array, device=self._device)

    @contextlib.contextmanager
    def _called(
        self, inputs: Inputs, seed: int | None = None, recorder: TorchRecorder | None = None
    ) -> Iterator[tuple[list[Any], dict[Keys, Any]]]:
        """Gives the float inputs and the outputs. The state is restored when the block ends."""
        torch = self._torch
        with (
            torch.inference_mode(False),
            # Also for values alone, since without gradients some layers use other kernels.
            torch.enable_grad(),
            _in_full_precision(torch.backends),
            _uncompiled(torch),
            Undo(torch) as undo,
        ):
            fn, tensors = undo.copy_if_possible(self._fn), list(map(self._tensor, inputs))
            leaves = [tensors[position].requires_grad_() for position in float_positions(inputs)]
            with undo.watching(fn), _with_noise(torch, seed):
                # An in-place layer may not write to a leaf.
                args = [tensor.clone() for tensor in tensors]
                with recorder.recording(fn, args) if recorder else contextlib.nullcontext():
                    outputs = _checked(flatten(fn(*args)))
                    outputs = {path: self._as_real(y) for path, y in outputs.items()}
                if seed is not None:
                    outputs = {path: y.clone() for path, y in outputs.items()}
            yield leaves, outputs

    def _as_real(self, y: Any) -> Any:
        return self._torch.stack([y.real, y.imag]) if y.is_complex() else y

    def outputs(self, inputs: Inputs, seed: int | None = None) -> dict[Keys, np.ndarray]:
        """The outputs. With a `seed`, every operation adds noise that stands for its rounding."""
        with self._called(inputs, seed) as (_, outputs):
            return {path: from_tensor(y) for path, y in outputs.items()}

    def gradients(
        self, inputs: Inputs, cotangents: Sequence[np.ndarray], seed: int | None = None
    ) -> list[np.ndarray]:
        """The gradient in each float input. The cotangents of integer outputs are ignored."""
        with self._called(inputs, seed) as (leaves, outputs):
            pairs = zip(outputs.values(), cotangents, strict=True)
            moving = [(y, self._tensor(grad).to(y)) for y, grad in pairs if y.requires_grad]
            grads = [None] * len(leaves)
            if moving:
                ys, weights = zip(*moving, strict=True)
                grads = self._torch.autograd.grad(ys, leaves, weights, allow_unused=True)
            return [
                from_tensor(self._torch.zeros_like(leaf) if grad is None else grad.to_dense())
                for leaf, grad in zip(leaves, grads, strict=True)
            ]

    def nodes(self, inputs: Inputs) -> tuple[list[Node], list[Node | None]]:
        """Record a call: all its nodes, and that of each output that depends on an input."""
        recorder = TorchRecorder(self._torch, inputs)
        with self._called(inputs, recorder=recorder) as (_, outputs):
            return recorder.graph.nodes, list(map(recorder.graph.node_of, outputs.values()))


def _checked(outputs: dict[Keys, Any]) -> dict[Keys, Any]:
    for path, y in outputs.items():
        if not is_tensor(y):
            raise TypeError(
                f"torch_fn must return tensors, alone or in tuples or mappings, but its "
                f"{output_name(path)} is {y!r}. Wrap it in a function that returns only tensors."
            )
    if not any(y.numel() for y in outputs.values()):
        raise ValueError(
            f"torch_fn returned no elements ({list(outputs.values())}), so any port would agree. "
            "Return a tensor, on an input for which it is not empty."
        )
    return outputs
