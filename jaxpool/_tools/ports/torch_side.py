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
from jaxpool._tools.ports.torch_precision import each_without_tf32, in_float64, without_tf32
from jaxpool._tools.ports.torch_state import Undo, intercepting, modules_of, tensors_in


def _uncompiled(torch: Any) -> Any:
    """A context in which `torch.compile` does nothing, so that each operation can be seen."""
    can_be_compiled = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if can_be_compiled else contextlib.nullcontext()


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
        modules = modules_of(self._torch, fn)
        held = (t for module in modules for t in (*module.parameters(), *module.buffers()))
        self._device = next((t.device for t in (*held, *given) if is_tensor(t)), "cpu")
        # Whether `fn` reads the older settings of TF32, which torch refuses while ours are set.
        self._reads_settings = False

    def _tensor(self, array: np.ndarray) -> Any:
        if array.dtype == jnp.bfloat16:
            return self._tensor(array.astype(np.float32)).bfloat16()
        return self._torch.tensor(array, device=self._device)

    @contextlib.contextmanager
    def _called(
        self, inputs: Inputs, wide: bool, watching: Any = None
    ) -> Iterator[tuple[list[Any], dict[Keys, Any]]]:
        """Gives the float inputs and the outputs. The state is restored when the block ends.

        `watching(fn, args)` is a context to put around the call itself.
        """
        torch = self._torch
        with (
            torch.inference_mode(False),
            # Also for values alone, since without gradients some layers use other kernels.
            torch.enable_grad(),
            _uncompiled(torch),
            Undo(torch) as undo,
        ):
            fn, tensors = undo.copy_if_possible(self._fn), list(map(self._tensor, inputs))
            if wide:
                tensors = [t.double() if t.is_floating_point() else t for t in tensors]
            if wide and fn is not self._fn and isinstance(fn, torch.nn.Module):
                # This also reaches a script, and what a checkpoint runs in the backward pass.
                fn.double()
            leaves = [tensors[position].requires_grad_() for position in float_positions(inputs)]
            with (
                each_without_tf32(torch) if self._reads_settings else without_tf32(torch.backends),
                undo.watching(fn),
                in_float64(torch) if wide else contextlib.nullcontext(),
            ):
                # An in-place layer may not write to a leaf.
                args = [tensor.clone() for tensor in tensors]
                with watching(fn, args) if watching else contextlib.nullcontext():
                    outputs = _checked(flatten(fn(*args)))
                    outputs = {path: self._as_real(y) for path, y in outputs.items()}
                if not watching:
                    # An output may be a tensor of the user's, for which `undo` has a stand-in.
                    outputs = {path: y.clone() for path, y in outputs.items()}
            with without_tf32(torch.backends):
                yield leaves, outputs

    def _as_real(self, y: Any) -> Any:
        return self._torch.stack([y.real, y.imag]) if y.is_complex() else y

    def outputs(self, inputs: Inputs, wide: bool = False) -> dict[Keys, np.ndarray]:
        try:
            with self._called(inputs, wide) as (_, outputs):
                return {path: from_tensor(y) for path, y in outputs.items()}
        except RuntimeError as error:
            if self._reads_settings or "legacy and new APIs" not in str(error):
                raise
        self._reads_settings = True
        return self.outputs(inputs, wide)

    def gradients(
        self, inputs: Inputs, cotangents: dict[Keys, np.ndarray], wide: bool
    ) -> list[np.ndarray]:
        """For each output that has a cotangent, its gradient in each float input."""
        with self._called(inputs, wide) as (leaves, outputs):
            by_output = (self._grads(outputs[path], leaves, c) for path, c in cotangents.items())
            return [
                from_tensor(self._torch.zeros_like(leaf) if grad is None else grad.to_dense())
                for grads in by_output
                for leaf, grad in zip(leaves, grads, strict=True)
            ]

    def _grads(self, y: Any, leaves: list[Any], cotangent: np.ndarray) -> Sequence[Any]:
        if not y.requires_grad:
            return [None] * len(leaves)
        weight, autograd = self._tensor(cotangent).to(y), self._torch.autograd
        with contextlib.suppress(RuntimeError):
            return autograd.grad(y, leaves, weight, retain_graph=True, allow_unused=True)
        # A reentrant checkpoint allows only this, which computes the weights' gradients too.
        for leaf in leaves:
            leaf.grad = None
        y.backward(weight, retain_graph=True)
        return [leaf.grad for leaf in leaves]

    def nodes(self, inputs: Inputs, wide: bool) -> tuple[list[Node], list[Node | None]]:
        """Record a call: all its nodes, and that of each output that depends on an input."""
        recorder = TorchRecorder(self._torch, inputs)
        with self._called(inputs, wide, recorder.recording) as (_, outputs):
            return recorder.graph.nodes, list(map(recorder.graph.node_of, outputs.values()))

    def epsilon(self, inputs: Inputs) -> float:
        """That of the coarsest float that a call computes."""
        seen: set[Any] = set()

        def note(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = operation(*args, **kwargs)
            seen.update(y.dtype for y in tensors_in(result))
            return result

        noting = intercepting(self._torch, note)
        with self._called(inputs, False, lambda fn, args: noting) as (leaves, outputs):
            seen.update(t.dtype for t in (*leaves, *outputs.values()))
        return max((self._torch.finfo(t).eps for t in seen if t.is_floating_point), default=0.0)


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
