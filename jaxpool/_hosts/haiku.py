"""What the tools know of Haiku: where a running `hk.transform` keeps its state."""

import contextlib
import sys
from typing import Any


def unchanged() -> contextlib.AbstractContextManager[Any]:
    """Inside it, Haiku works on copies of its parameters, state, random stream and module names."""
    stateful: Any = sys.modules.get("haiku._src.stateful")
    if not getattr(sys.modules.get("haiku._src.base"), "frame_stack", None):
        return contextlib.nullcontext()
    return stateful.temporary_internal_state(stateful.internal_state())
