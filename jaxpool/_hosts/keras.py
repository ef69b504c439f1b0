"""What the tools know of Keras: how to make a twin of a layer, and how to leave one unchanged.

A twin shares one `__dict__` with its layer, so weights, losses and settings are the layer's own.
It differs in `call`, and in the functions that `fit`, `evaluate` and `predict` compile.
"""

import contextlib
import functools
import importlib
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from jax.extend.core import set_current_trace

from jaxpool._hosts import twins
from jaxpool._hosts.twins import WRAPPERS, Wrapper

_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function")
# The functions of Keras that copy a layer by its config, each with what to do instead.
_COPIERS = {
    "Bidirectional.__init__": "Give it the bare layer, and wrap the Bidirectional.",
    "clone_model": "Clone the bare model, and wrap the clone.",
}
# Keras tells layers apart by identity, so a layer that is wrapped alike twice has one twin.
_twins: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def is_layer(value: Any) -> bool:
    return twins.is_instance(value, "keras", "Layer")


def twin(layer: Any, wrapper: Wrapper) -> Any:
    wrappers = (*getattr(layer, WRAPPERS, ()), wrapper)
    original = layer.__wrapped__ if hasattr(layer, WRAPPERS) else layer
    if (new := _twins.get((id(original), wrappers))) is None:
        cls: Any = type(original)
        new = twins.sharing_attributes(_twin_class(cls), original)
        for name, value in {
            WRAPPERS: wrappers,
            "__wrapped__": original,
            "__compiled__": {},
        }.items():
            object.__setattr__(new, name, value)
        _twins[id(original), wrappers] = new
    return new


@functools.cache
def _twin_class(cls: Any) -> Any:
    def add_loss(self: Any, loss: Any) -> None:
        _check_losses_count_once(self)
        cls.add_loss(self, loss)

    def compute_output_spec(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras makes these shapes up, so they are not for `select` or a hook to see.
        return self.__wrapped__.compute_output_spec(*args, **kwargs)

    members = {
        # Keras saves every layer that it finds in an attribute, unless the name starts with "__".
        "__slots__": (WRAPPERS, "__wrapped__", "__compiled__"),
        # Keras clones a model by calling its class. That gives a bare one, as `from_config` does.
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__reduce__": lambda self: twins.reduced(self.__wrapped__, self),
        "__copy__": lambda self: twins.shallow_copy(self.__wrapped__, self),
        "add_loss": add_loss,
        "compute_output_spec": compute_output_spec,
        "from_config": cls.from_config,
        **{name: _wrapped_method(name) for name in ("call", "quantized_call")},
        **guards_against_copies(cls),
    }
    if hasattr(cls, "make_train_function"):
        members |= {name: _own_compiled_function(name) for name in _COMPILED_FUNCTIONS}
    twin_class = twins.subclass(cls, members)
    # A `.keras` file names a layer's class as these tables do, and so loads it unwrapped.
    for table in (
        importlib.import_module("keras.src.api_export").REGISTERED_OBJS_TO_NAMES,
        importlib.import_module("keras.src.saving.object_registration").GLOBAL_CUSTOM_NAMES,
    ):
        if cls in table:
            table[twin_class] = table[cls]
    return twin_class


def _wrapped_method(name: str) -> property:
    """A property, because a plain method would lose to one that was assigned to the layer."""

    def get(twin: Any) -> Any:
        method = getattr(twin.__wrapped__, name)
        return functools.update_wrapper(functools.partial(twins.call_wrapped, twin, method), method)

    return property(get, lambda twin, method: setattr(twin.__wrapped__, name, method))


def _own_compiled_function(name: str) -> property:
    """It is dropped when `compile` is called on the model or on any of its twins."""

    def get(twin: Any) -> Any:
        function, config = twin.__compiled__.get(name, (None, None))
        return function if config is getattr(twin, "_compile_config", None) else None

    def set_(twin: Any, function: Any) -> None:
        twin.__compiled__[name] = function, getattr(twin, "_compile_config", None)
        if function is None:
            vars(twin)[name] = None

    return property(get, set_)


def guards_against_copies(cls: Any) -> dict[str, property]:
    """Members for a twin's class, which raise where Keras would copy it without its wrappers."""

    def get_config(twin: Any) -> Any:
        # A config holds no wrapper. That suits a file, but not a layer that is made from it now.
        callers = {_keras_function(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
        for copier in (copier for copier in _COPIERS if copier in callers):
            _check_may_lose_wrappers(twin, copier)
        return cls.get_config.__get__(twin)

    def name(twin: Any) -> str:
        # These two clone a model with no config, a layer at a time, and then read its name.
        caller, cloners = sys._getframe(1), ("_clone_sequential_model", "_clone_functional_model")
        if _keras_function(caller) in cloners and caller.f_locals["model"] is twin:
            _check_may_lose_wrappers(twin, "clone_model")
        return vars(twin)["name"]

    return {
        "get_config": property(get_config),
        "name": property(name, lambda twin, name: vars(twin).update(name=name)),
    }


def _keras_function(frame: FrameType) -> str | None:
    is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
    return frame.f_code.co_qualname if is_keras else None


def _check_may_lose_wrappers(twin: Any, copier: str) -> None:
    if any(getattr(wrapper, "changes_gradients", False) for wrapper in getattr(twin, WRAPPERS)):
        raise ValueError(
            f"The layer {twin.name!r} is wrapped to change its gradients, and Keras's "
            f"{copier.removesuffix('.__init__')} would copy it without that. {_COPIERS[copier]}"
        )


def _check_losses_count_once(twin: Any) -> None:
    """A model adds up the losses of its layers, and would find a twin's in its original too."""
    state = importlib.import_module("keras.src.backend.common.global_state")
    running = state.get_global_attribute("current_call_ctx")
    layers = [] if running is None else running.entry_layer._flatten_layers()
    if sum(vars(layer) is vars(twin) for layer in layers) > 1:
        raise ValueError(
            f"The layer {twin.name!r} adds a loss, and its model holds it wrapped in two ways, or "
            "both wrapped and bare, so Keras would count that loss twice. Wrap every use alike, "
            "or wrap the model around them and choose among its sites."
        )


@contextlib.contextmanager
def unchanged(objects: Sequence[Any], callers_trace: Any, dropped: list[str]) -> Iterator[None]:
    """No Keras variable changes, and the layers among `objects` keep the losses that they had.

    `dropped` gets the name of each variable that would have changed.
    """
    if not hasattr(sys.modules.get("keras"), "StatelessScope"):
        yield
        return
    layers = [part for layer in filter(is_layer, objects) for part in layer._flatten_layers()]
    losses = [(layer, list(layer._losses), set(layer._loss_ids)) for layer in layers]
    scope = _scope_class()(collect_losses=True)
    scope.dropped = dropped
    scope.__enter__()
    try:
        yield
    finally:
        # Leaving initialises the variables of layers that were built meanwhile.
        with set_current_trace(callers_trace):
            scope.__exit__()
        for layer, values, ids in losses:
            layer._losses[:] = values
            layer._loss_ids.clear()
            layer._loss_ids.update(ids)


@functools.cache
def _scope_class() -> Any:
    base: Any = sys.modules["keras"].StatelessScope

    class Scope(base):
        """A scope in which each variable starts with the value that it has outside."""

        def add_update(self, update: Any) -> None:
            self.dropped.append(update[0].path)
            super().add_update(update)

        def get_current_value(self, variable: Any) -> Any:
            value = super().get_current_value(variable)
            if value is None and self.original_scope is not None:
                value = self.original_scope.get_current_value(variable)
            return variable._value if value is None else value

    return Scope
