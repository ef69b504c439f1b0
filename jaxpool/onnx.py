"""Export to ONNX, by way of jax2onnx. It needs the extra `jaxpool[onnx]`."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.mode import in_mode
from jaxpool._hosts import jax2onnx
from jaxpool._tools.onnx import foreign
from jaxpool._tools.onnx.replacements import for_one_conversion

if importlib.util.find_spec("jax2onnx") is None:
    raise ModuleNotFoundError(
        "jaxpool.onnx needs jax2onnx. Install it with: pip install 'jaxpool[onnx]'", name="jax2onnx"
    )
if not (_found := importlib.metadata.version("jax2onnx")).startswith(f"{jax2onnx.VERSION}."):
    raise ImportError(
        f"jaxpool.onnx needs jax2onnx {jax2onnx.VERSION}, and found {_found}. Run: pip install "
        f"'jax2onnx=={jax2onnx.VERSION}.*'"
    )

__all__ = ["to_onnx"]


def to_onnx(fn: Callable[..., Any], inputs: Sequence[Any], **options: Any) -> Any:
    """Convert a function or a model to ONNX, whichever library's pools it uses.

    A pool that ONNX has becomes one node, and the others become ordinary operations.
    onnxruntime's `MaxPool` can pass over a NaN; to keep it, convert `as_plain_jax(fn)`.

    Args:
        fn: A function or a model from any library. It needs no wrapper.
        inputs: For each argument, a shape of float32 or a `jax.ShapeDtypeStruct`. A string in a
            shape, such as `"B"`, is a length that is known only at run time.
        options: Those of `jax2onnx.to_onnx`, such as `opset`, `input_names` and `return_mode`.

    Returns:
        What `jax2onnx.to_onnx` returns: by default, an `onnx.ModelProto`.

    Raises:
        NotImplementedError: If ONNX cannot express a pool. The message names the pool.

    Examples:
        >>> from jaxpool.onnx import to_onnx
        >>> def pool(x):
        ...     return jaxpool.max_pool(x, 2, axes=(-2, -1))
        >>> model = to_onnx(pool, [("B", 3, "H", "W")])
        >>> [node.op_type for node in model.graph.node]
        ['MaxPool']
    """
    check_callable(fn=fn)
    with in_mode(for_one_conversion(with_onnx_pools=True)):
        return jax2onnx.convert(fn, inputs, foreign.LOWERINGS, **options)
