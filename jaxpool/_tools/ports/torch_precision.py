"""Making torch compute without TF32, or in float64."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxpool._tools.ports.inputs import is_tensor
from jaxpool._tools.ports.torch_state import intercepting, mapped


@contextlib.contextmanager
def without_tf32(backends: Any) -> Iterator[None]:
    """By default, torch convolves float32 on a GPU in 10 bits."""
    # torch 2.9 renamed the setting. The new one is inherited, until it is set; and that cannot be
    # undone. So this sets the root, and then only those that do not follow it.
    if hasattr(backends, "fp32_precision"):
        setting: tuple[str, Any] = ("fp32_precision", "ieee")
        cudnn = backends.cudnn
        holders = [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    else:
        setting, holders = ("allow_tf32", False), [backends.cuda.matmul, backends.cudnn]
    name, full = setting
    with contextlib.ExitStack() as stack:
        for holder in (holder for holder in holders if getattr(holder, name) != full):
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, full)
        yield


def each_without_tf32(torch: Any) -> Any:
    """Between two operations the settings are the user's, which `cudnn.flags` can read."""

    def run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with without_tf32(torch.backends):
            return operation(*args, **kwargs)

    return intercepting(torch, run)


@contextlib.contextmanager
def in_float64(torch: Any) -> Iterator[None]:
    """Each operation gets wide copies of its float tensors, and float64 for any dtype it names."""
    # By identity: a tensor, and its copy. What is written to that stays there for later readers.
    copies: dict[int, tuple[Any, Any]] = {}

    def wide(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            is_float = value.is_floating_point or value.is_complex
            return torch.promote_types(value, torch.float64) if is_float else value
        if is_tensor(value) and wide(value.dtype) != value.dtype and id(value) not in copies:
            copies[id(value)] = value, value.to(wide(value.dtype))
        return copies.get(id(value), (value, value))[1]

    def run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            operation = torch.Tensor.double
        return mapped(wide, operation(*mapped(wide, args), **mapped(wide, kwargs)))

    with contextlib.ExitStack() as stack, intercepting(torch, run):
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield
