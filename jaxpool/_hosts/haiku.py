"""What the tools know of Haiku: where a running `hk.transform` keeps its state."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax


@contextlib.contextmanager
def unchanged(dropped: list[str]) -> Iterator[None]:
    """Inside it, Haiku works on copies of its parameters, state, random stream and module names.

    `dropped` gets an entry if the state or the stream would have changed.
    """
    stateful: Any = sys.modules.get("haiku._src.stateful")
    if not getattr(sys.modules.get("haiku._src.base"), "frame_stack", None):
        yield
        return
    before = stateful.internal_state()
    with stateful.temporary_internal_state(before):
        yield
        old, new = (jax.tree.leaves((s.state, s.rng)) for s in (before, stateful.internal_state()))
        dropped += ["Haiku's state"] * (list(map(id, old)) != list(map(id, new)))
