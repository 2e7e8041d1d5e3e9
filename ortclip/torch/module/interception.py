"""Keeps, while a module is traced, what a list of its operators would lose.

That is where gradients stop, the calls of autograd Functions, and which way the code went on a tensor's value.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import fx
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from ortclip.errors import Error
from ortclip.torch.module import markers
from ortclip.torch.module.nesting import PLAIN

aten = torch.ops.aten

_REFUSED = {
    "register_hook": "registers a hook on a tensor",
    "retain_grad": "retains the gradient of an inner tensor",
    "detach_": "detaches a tensor in place",
    "grad": "reads or computes a gradient",
    "backward": "reads or computes a gradient",
}
_OF_STRIDES = ("is_contiguous", "stride", "dim_order", "as_strided", "as_strided_scatter")
# One that no program picks, so that its own seeding shows.
_SEED = 0x5EED_0F_7ACE
_SCALED_DRAWS = (aten.bernoulli.default, aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
_HIDDEN_CHANGE = "changes a parameter or an activation in place, hidden from autograd by no_grad, detach or .data"
# Functions by which PyTorch gives one operator its gradient.
_OF_OPERATORS = ("torch._library.", "torch._higher_order_ops.", markers.__name__)


class Diverged(Exception):
    """A branch has not gone the way that it went in the trace."""


class Assumption:
    """A node that asks again what the module's code asked of a tensor."""

    __name__ = "assumption"

    def __init__(self, question: Any, answer: bool, where: str) -> None:
        self._question, self._answer, self.where = question, answer, where

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._question(*args, **kwargs) != self._answer:
            raise Diverged(self.where)
        return torch.empty(0)


class FunctionCall:
    """A node that calls an autograd Function, under the autocast that the module had set."""

    def __init__(self, function: Any, device: str) -> None:
        self.__name__, self._apply = function.__name__, function.apply
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(*self._autocast):
            return self._apply(*args, **kwargs)


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would skip torch.cond's code from now on, which breaks that for plain modules too."""
        return True


class Answers(_Mode):
    """Notes, in a real run, the answers that Python code gets from tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.given: list[bool] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_question(func, args):
            self.given.append(result)
        return result


class Unanswered(Exception):
    """The code branches on a value, so it can be traced only with the answers of a real run."""


class Intricate(Exception):
    """The code pads by a remainder of a size. From there on, the tracer's formulas of sizes grow for minutes."""


class Interception(_Mode):
    """`effects` shows what the forward pass has changed so far, and `place` where the user's code stands."""

    def __init__(
        self,
        answers: Sequence[bool] | None,
        effects: Callable[[], object],
        place: Callable[[], str],
        is_impatient: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_impatient = is_impatient
        self._answers, self._effects, self._place = None if answers is None else iter(answers), effects, place
        # By the id of a stopped tensor: itself, its source, and the version of that.
        self._stopped: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._inside_an_operator, self._methods = False, _Methods()

    @property
    def reads_strides(self) -> bool:
        return not self._methods.called.isdisjoint(_OF_STRIDES)

    @contextmanager
    def watching(self) -> Iterator[None]:
        unsaved = saved_tensors_hooks(lambda _: None, lambda _: _refuse(_REFUSED["grad"]))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_SEED)
            with functions_intercepted(self._function), unsaved, self._methods, self:
                yield
            _check_seed()
        if any(is_changed(stopped) for stopped, _, _ in self._stopped.values()):
            _refuse(_HIDDEN_CHANGE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_impatient and func is aten.constant_pad_nd.default and "Mod(" in str(args[1]):
            raise Intricate
        if "c10d" in func.namespace:
            _refuse("talks to other processes")
        if func.namespace == "higher_order" and any(map(_alters_gradients, tree_leaves(args))):
            _refuse(f"stops or alters a gradient inside torch.{func.name()}")
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            _check_seed()
        for x in args if self._stopped else ():
            if (found := self._stopped.get(id(x))) and found[1]._version != found[2]:
                _refuse(_HIDDEN_CHANGE)
        if func is aten.detach.default and args[0].requires_grad and not self._inside_an_operator:
            return self._stop(args[0])
        if func is aten._linalg_check_errors.default:
            markers.as_one_node(check_for_errors, _nothing, *args, **kwargs)
            return None
        if _is_question(func, args):
            return self._assume(func, args, kwargs)
        if func in _SCALED_DRAWS and not kwargs:
            return self._draw(func, *args)
        if not torch.is_grad_enabled() and not self._inside_an_operator and func.namespace != "prim":
            if _is_in_place(func) and getattr(args[0], "requires_grad", False):
                return self._change_unseen(func, args, kwargs)
            args, kwargs = tree_map_only(torch.Tensor, self._stop, (args, kwargs))
        return func(*args, **kwargs)

    def before_detach(self, x: torch.Tensor) -> torch.Tensor:
        """The tensor whose memory it has in PyTorch. In the trace, a stopped tensor is a copy."""
        return self._stopped[id(x)][1] if id(x) in self._stopped else x

    def _stop(self, x: torch.Tensor) -> torch.Tensor:
        if not x.requires_grad:
            return x
        with torch._C._AutoDispatchBelowAutograd():
            stopped: torch.Tensor = markers.STOP(x)
        self._stopped[id(stopped)] = stopped, x, x._version
        return stopped

    def _change_unseen(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Under no_grad a tensor takes its new values, and its gradient still goes where it went."""
        (x, *_), (old, *others) = args, tree_map_only(torch.Tensor, self._stop, args)
        if x._is_view() or torch.Tag.inplace_view in func.tags:
            _refuse(_HIDDEN_CHANGE)
        new = func(old.clone(), *others, **tree_map_only(torch.Tensor, self._stop, kwargs))
        return aten.copy_.default(x, new + torch.where(old.isfinite(), x - old, 0.0))

    def _draw(self, func: Any, *args: Any) -> torch.Tensor:
        """From standard numbers, as PyTorch's CPU kernels do. Those can be drawn before the graph runs."""
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        blank = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))  # type: ignore[no-untyped-call]
        if func is aten.bernoulli.default:
            aten._assert_async(((args[0] >= 0) & (args[0] <= 1)).all())
            drawn = (torch.rand_like(blank) < args[0]).to(blank.dtype)
        else:
            drawn = torch.randn_like(blank) * (*args, 1.0)[1] + args[0]
        # The gradient is 0, and not None.
        return sum((torch.where(x.isfinite(), x, 0.0) * 0 for x in tensors if x.requires_grad), markers.STOP(drawn))

    def _assume(self, question: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self._answers is None:
            raise Unanswered
        if (answer := next(self._answers, None)) is None:
            _refuse("depends on the values in a tensor")
        assumption = Assumption(question, answer, self._place())
        with torch.enable_grad():  # no gradient has to be stopped here
            markers.as_one_node(assumption, _nothing, *args, **kwargs)
        return answer

    def _function(self, function: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function.__module__.startswith(_OF_OPERATORS) or function.__name__.startswith("GeneratedBackwardFor"):
            if not torch.is_grad_enabled() and function is not markers.Attached:
                args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
            outer, self._inside_an_operator = self._inside_an_operator, True
            try:
                return apply(*args, **kwargs)
            finally:
                self._inside_an_operator = outer
        if self._inside_an_operator:
            return apply(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if function is CheckpointFunction:
            with torch.set_grad_enabled(torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
                return args[0](*args[2:])
        if function is BackwardHookFunction:
            _refuse("calls a module that has a backward hook")
        if not tensors or not all(
            isinstance(x, (*PLAIN, torch.Tensor, torch.SymInt)) for x in tree_leaves((args, kwargs))
        ):
            _refuse(f"passes {function.__name__} an object")
        call, before = FunctionCall(function, tensors[0].device.type), self._effects()
        results = markers.as_one_node(call, functools.partial(_sizes_of, call), *args, **kwargs)
        if self._effects() != before:
            _refuse(f"calls {function.__name__}, which changes Python objects")
        return results


def check_for_errors(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Of linear algebra. The tracer takes no operator that has an effect and no result."""
    aten._linalg_check_errors(*args, **kwargs)
    return torch.empty(0)


def _nothing(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.new_empty(0)


def _sizes_of(call: FunctionCall, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, torch.empty_like, (args, kwargs))
    with _Unchanging(call.__name__, tree_leaves((args, kwargs))):
        results = call(*args, **kwargs)
    found = results if isinstance(results, tuple) else (results,)
    if not all(isinstance(y, torch.Tensor) and not has_free_unbacked_symbols(y) for y in found):
        _refuse(f"calls {call.__name__}, whose results cannot be foreseen")
    return results


class _Unchanging(TorchDispatchMode):
    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name, self._tensors = name, [x for x in arguments if isinstance(x, torch.Tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        written = tree_leaves((args[:1], (kwargs or {}).get("out"))) if func._schema.is_mutable else []
        if any(torch._C._is_alias_of(x, own) for x in written if x is not None for own in self._tensors):  # type: ignore[attr-defined]
            _refuse(f"calls {self._name}, which changes a tensor in place")
        if any(map(is_traced, given)):
            _refuse(f"calls {self._name}, which reads a tensor that is no argument of it")
        return func(*args, **(kwargs or {}))


class _Methods(torch.overrides.TorchFunctionMode):
    """Notes the functions and methods that Python code calls, and refuses some."""

    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.called.add(name := getattr(func, "__name__", ""))
        if name in ("__get__", "__set__"):
            accessor, name = name, getattr(func.__self__, "__name__", "")
            if (accessor, name) == ("__set__", "data"):
                _refuse("assigns to a tensor's .data")
        if name in _REFUSED and any(is_traced(x) and x.requires_grad for x in tree_leaves(args)):
            _refuse(_REFUSED[name])
        return func(*args, **(kwargs or {}))


@contextmanager
def functions_intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """This thread's autograd Functions go to `handler(function, apply, *args)`, even by an `apply` bound earlier."""
    thread = threading.get_ident()

    def intercepted(function: Any, *args: Any, **kwargs: Any) -> Any:
        apply = super(_SingleLevelFunction, function).apply
        return handler(function, apply, *args, **kwargs) if threading.get_ident() == thread else apply(*args, **kwargs)

    _SingleLevelFunction.apply = classmethod(intercepted)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def is_traced(x: Any) -> bool:
    return isinstance(x, torch._subclasses.functional_tensor.FunctionalTensor)


def is_changed(x: Any) -> bool:
    """Whether the trace has written to this tensor's memory. Its version misses BatchNorm's statistics."""
    return bool(torch._functionalize_has_data_mutation(x.elem))  # type: ignore[attr-defined]


def _check_seed() -> None:
    if torch.initial_seed() != _SEED:
        _refuse("seeds PyTorch's random numbers")


def _alters_gradients(body: Any) -> bool:
    """The bodies of torch.cond and its kind are traced out of our sight."""
    parts = (
        [part for part in body.modules() if isinstance(part, fx.GraphModule)]
        if isinstance(body, fx.GraphModule)
        else []
    )
    calls = (node for part in parts for node in part.graph.nodes if node.op.startswith("call"))
    return any(re.search("detach|grad|data", str(node.target)) for node in calls)


def _is_in_place(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload) and any(x.is_write for x in func._schema.arguments[:1])


def _is_question(func: Any, args: Sequence[Any]) -> bool:
    if func is aten._local_scalar_dense.default:
        return bool(args[0].dtype == torch.bool)
    return func in (aten.equal.default, aten.allclose.default)


def _refuse(what: str) -> NoReturn:
    raise Error(f"Its forward pass {what}.")
