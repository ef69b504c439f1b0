"""Running torch code, and then undoing what it did to modules, tensors and random generators."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from jaxpool._sites.models import reachable
from jaxpool._tools.ports.inputs import is_tensor


def tensors_in(tree: Any) -> list[Any]:
    """The tensors among the arguments or the results of a torch operation."""
    if isinstance(tree, dict | list | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [tree] if is_tensor(tree) else []


def mapped(fn: Callable[[Any], Any], tree: Any) -> Any:
    """`fn` of each argument or result of a torch operation, in the same plain containers."""
    if type(tree) is dict:
        return {key: mapped(fn, part) for key, part in tree.items()}
    return (
        type(tree)(mapped(fn, part) for part in tree) if type(tree) in (list, tuple) else fn(tree)
    )


def modules_of(torch: Any, fn: Any) -> list[Any]:
    """The modules that `fn` is, belongs to, or closes over."""
    kinds = torch.nn.Module, torch.ScriptMethod
    attributes = getattr(getattr(fn, "__self__", fn), "__dict__", {})
    found = reachable([fn, *attributes.values()], lambda value: isinstance(value, kinds))
    # A scripted method knows only the C++ side of its module.
    wrap = torch.jit._recursive.wrap_cpp_module
    return [wrap(each.owner) if isinstance(each, torch.ScriptMethod) else each for each in found]


def intercepting(torch: Any, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """A context in which `handle(operation, args, kwargs)` runs in place of each operation."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(func, args, kwargs or {})

    return Mode()


class Undo(contextlib.ExitStack):
    """On exit, restores whatever was used under `watching()`, even through a closure."""

    def __init__(self, torch: Any) -> None:
        super().__init__()
        self._torch = torch
        # By identity, the objects that are saved already, and the tensors that are not the user's.
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By identity: a tensor that operations may not get, and the one that they get instead.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def copy_if_possible(self, fn: Any) -> Any:
        """A copy also protects state in plain Python objects, which `watching` does not see."""
        copies: dict[int, Any] = {}
        try:
            fn = copy.deepcopy(fn, copies)
        except Exception:
            # torch refuses to copy a computed tensor, such as the weight under `weight_norm`.
            return fn
        self._known.update({id(each): each for each in copies.values() if is_tensor(each)})
        return fn

    @contextlib.contextmanager
    def watching(self, fn: Any) -> Iterator[None]:
        torch, hooks = self._torch, self._torch.nn.modules.module
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        self.enter_context(torch.random.fork_rng(gpus))
        with (
            intercepting(torch, self._run),
            hooks.register_module_forward_pre_hook(lambda module, _: self._save_module(module)),
        ):
            # A method, such as `model.encode`, runs no hook of its own module.
            for module in modules_of(torch, fn):
                self._save_module(module)
            yield

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._known
        self._known[id(value)] = value
        return is_new

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, self._torch.Generator):
                self.callback(value.set_state, value.get_state())
        for tensor in filter(self._is_new, tensors_in((args, kwargs))):
            self._save_tensor(tensor)
        if not self._stand_ins:
            result = operation(*args, **kwargs)
        else:
            given = mapped(lambda a: self._stand_ins.get(id(a), (a, a))[1], (args, kwargs))
            result = operation(*given[0], **given[1])
            # An operation in place returns its operand, which the caller may store.
            result = args[0] if args and result is given[0][0] else result
        self._known.update({id(tensor): tensor for tensor in tensors_in(result)})
        return result

    def _save_tensor(self, tensor: Any) -> None:
        torch = self._torch
        if torch.nn.parameter.is_lazy(tensor) or tensor.grad_fn is not None:
            return
        if tensor.is_inference():
            # Made under `inference_mode`, it cannot be saved for the backward pass.
            self._stand_ins[id(tensor)] = tensor, tensor.detach().clone()
            return
        if tensor.requires_grad:
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        elif (base := tensor._base) is not None:
            # Once written, a view could not be detached from the graph again. Its base can.
            self._stand_ins[id(tensor)] = tensor, tensor.view_as(tensor)
            if self._is_new(base):
                self._save_tensor(base)
            return
        # A sparse tensor, or one inside a transform of `torch.func`, has no memory to restore.
        with contextlib.suppress(RuntimeError):
            if tensor.data_ptr() and (storage := tensor.data).data_ptr():
                self.callback(_restore_tensor, tensor, storage, storage.clone())

    def _save_module(self, root: Any) -> None:
        if id(root) in self._known:
            return
        for module in filter(self._is_new, root.modules()):
            # A lazy module changes its class when it first runs, which cannot be undone.
            if isinstance(module, self._torch.nn.modules.lazy.LazyModuleMixin):
                continue
            attributes = vars(module)
            # Parameters, buffers and hooks are in dicts among the attributes.
            for holder in (attributes, *attributes.values()):
                if isinstance(holder, dict | list):
                    self.callback(_restore_contents, holder, copy.copy(holder))
            # TorchScript's operations are not intercepted, so show its buffers to `_run`.
            for name, buffer in module.named_buffers(recurse=False):
                buffer.dim()
                if isinstance(module, self._torch.jit.ScriptModule):
                    self.callback(setattr, module, name, buffer)


def _restore_tensor(tensor: Any, storage: Any, values: Any) -> None:
    if tensor.grad_fn is not None:
        tensor.detach_()
    if not storage.equal(values):
        storage.copy_(values)
    if (tensor.data_ptr(), tensor.shape) != (storage.data_ptr(), storage.shape):
        tensor.data = storage


def _restore_contents(holder: Any, contents: Any) -> None:
    if isinstance(holder, list):
        holder[:] = contents
        return
    for key in holder.keys() - contents.keys():
        del holder[key]
    for key, value in contents.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value
