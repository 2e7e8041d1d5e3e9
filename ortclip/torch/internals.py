"""Every private name of PyTorch that ortclip uses, apart from ATen's operators. Check these against a new release."""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import exc
from torch._dynamo.callback import callback_handler
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable
from torch._guards import TracingContext
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export._trace import _ignore_backend_decomps
from torch.onnx._internal.exporter import _constants, _core, _ir_passes, _tensors
from torch.onnx._internal.exporter._torchlib import _torchlib_registry
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["dynamo_config", "pytree"]

_C: Any = torch._C

# Dynamo.
GRAPH_BREAKS = (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError)
RecompileLimit = exc.FailOnRecompileLimitHit
GLOBAL_HOOKS = [
    hooks for name, hooks in vars(torch.nn.modules.module).items() if re.fullmatch("_global_.*_hooks", name)
]

# The ONNX exporter, whose public entry would trace again, and prepare every translation first.
FUNCTION_DOMAIN = _constants.LOCAL_FUNCTION_DOMAIN
translate_graph, add_opset_imports = _core._translate_fx_graph, _ir_passes.add_opset_imports
SymbolicTensor, own_translations = _tensors.SymbolicTensor, _torchlib_registry.get_torchlib_ops

has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
without_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would skip torch.cond's code from now on, which breaks that for plain modules too."""
        return True


class TypePromotion(type_promotion._TypePromotionInterpreter):
    """The exporter's pass, without its running every node again to learn the types that the trace has noted."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        torch.fx.Interpreter.__init__(self, torch.nn.Module(), garbage_collect_values=False, graph=graph)
        self.type_promotion_table = type_promotion.TypePromotionTable()

    def run_node(self, n: torch.fx.Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            self._maybe_promote_node(n, rule)
        return n.meta.get("val")


def around_compilations(start: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    if start not in callback_handler.start_callbacks:  # torch.compiler.reset forgets them
        callback_handler.register_start_callback(start)
        callback_handler.register_end_callback(end)


def is_from_compiling(error: Exception) -> bool:
    """Dynamo lets some errors keep their type, such as its own AssertionErrors, but marks them."""
    return isinstance(error, exc.TorchDynamoException) or hasattr(error, "innermost_user_frame_summary")


def recompile_reason() -> str | None:
    """The guard whose failure led to the present compilation."""
    reason = get_metrics_context()._metrics.get("recompile_reason")
    return re.sub(r"^\S+: |\s+#.*", "", reason.partition("\n")[0]) if reason else None


@contextmanager
def breaking_at_python_random() -> Iterator[None]:
    """Dynamo would replay the first state of a generator for ever: see test_pythons_random_numbers_are_drawn_anew."""
    with (
        mock.patch.object(RandomVariable, "is_supported_random_obj", return_value=False),
        mock.patch.object(UserDefinedObjectVariable, "is_supported_random", return_value=False),
    ):
        yield


def objects_assigned_to() -> list[object] | None:
    """The objects whose attributes the frame that is being compiled assigns. None if it has any other side effect."""
    effects = InstructionTranslator.current_tx().output.side_effects
    changed = [x for x in effects._get_modified_vars() if "New" not in type(x.mutation_type).__name__]
    objects = [x.value for x in changed if isinstance(x, UserDefinedObjectVariable)]
    plain = [x for x in objects if hasattr(x, "__dict__") and not isinstance(x, dict | list | set | deque)]
    return plain if len(plain) == len(changed) and not effects.tensor_hooks else None


def traced_code() -> set[object]:
    """Of the functions that the present compilation has gone through."""
    return set(TracingContext.get().traced_code)


def guard_sources(check_for: Callable[[Any], Callable[[Any], bool] | None]) -> None:
    """Guards the graph that is being compiled by a check of each value that Dynamo matches, if it is given one."""

    def create(builder: Any, guard: Any) -> None:
        if holds := check_for(builder.get(guard)):
            _add_check(builder, f"holds({builder.arg_ref(guard)})", holds)

    guards = TracingContext.get().guards_context.dynamo_guards
    matched = (
        x.originating_source for x in guards if re.search("(TYPE|EQUALS|CONSTANT|KEYS)_MATCH", x.create_fn_name())
    )
    for source in dict.fromkeys(matched):
        guards.add(source.make_guard(create))


def guard_state(holds: Callable[[], bool]) -> None:
    guard = GlobalStateSource().make_guard(lambda builder, _: _add_check(builder, "holds()", holds))
    TracingContext.get().guards_context.dynamo_guards.add(guard)


def _add_check(builder: Any, code: str, holds: Callable[..., bool]) -> None:
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars=_get_closure_vars() | {"holds": holds})


def record_onnx_node(node: Any) -> None:
    _core.current_tracer.nodes.append(node)  # type: ignore[union-attr]


def schema_of(operator: Any) -> Any:
    return operator._schema


def symbol_of(size: torch.SymInt) -> Any:
    """A size's first name, whatever the trace has since found it to equal."""
    return size.node._expr


def version_of(x: torch.Tensor) -> int:
    return x._version


def base_of(x: torch.Tensor) -> torch.Tensor | None:
    return x._base


def saved_inputs(ctx: Any) -> Sequence[Any]:
    """Each has an `unpack`, which checks that it alone is unchanged."""
    return ctx._raw_saved_tensors  # type: ignore[no-any-return]


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike torch.func.functionalize, this runs beneath autograd, and so keeps `requires_grad`."""
    return dispatch_functionalize(function, FunctionalTensorMode())


def is_functionalizing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def is_changed(x: Any) -> bool:
    """Whether a functionalized function has written to this tensor. Its version misses BatchNorm's statistics."""
    return bool(torch._functionalize_has_data_mutation(x.elem))  # type: ignore[attr-defined]


def is_reshaped(x: Any) -> bool:
    changes = torch._functionalize_has_metadata_mutation, torch._functionalize_was_storage_changed
    return any(change(x.elem) for change in changes)


@contextmanager
def composite_kernels(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Traces each operator as `kernel(operator, its parts, *args)`, after autocast, as torch.export keeps its own.

    Only Python's dispatcher reads these kernels, and only the tracing thread uses that.
    """
    composite, autograd = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.Autograd

    saved = {operator: dict(operator.py_kernels) for operator in kernels}
    for operator, own in saved.items():
        parts = own.get(composite) or own.get(autograd) or functools.partial(operator._op_dk, composite)
        keys = own.keys() & {composite, autograd} or {composite}
        operator.py_kernels.update(dict.fromkeys(keys, functools.partial(kernels[operator], operator, parts)))
        operator._dispatch_cache.clear()
    try:
        with _ignore_backend_decomps():
            yield
    finally:
        for operator, own in saved.items():
            operator.py_kernels.clear()
            operator.py_kernels.update(own)
            operator._dispatch_cache.clear()


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Operators work out only sizes and types, and may meet real constants and `item`."""
    before = mode.allow_non_fake_inputs, mode.allow_scalar_outputs
    mode.allow_non_fake_inputs = mode.allow_scalar_outputs = True
    try:
        with mode, enable_python_dispatcher():
            yield
    finally:
        mode.allow_non_fake_inputs, mode.allow_scalar_outputs = before
        mode.shape_env.pending_fresh_unbacked_symbols.clear()  # they belong to no node of Dynamo's


@contextmanager
def distributions_checked_as_before() -> Iterator[None]:
    """The first torch.compile turns off the checks of torch.distributions for the whole process."""
    before = torch.distributions.Distribution._validate_args
    yield
    torch.distributions.Distribution.set_default_validate_args(before)


def in_autograd_function() -> bool:
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensors_hooks_in_force() -> object:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def has_backward_hooks(owner: torch.Tensor | torch.nn.Module) -> bool:
    names = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(owner, name, None) for name in names)


def overrides_operators(kind: type[torch.Tensor]) -> bool:
    own = (vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    inert = (None, _C._disabled_torch_function_impl)
    return any("__torch_dispatch__" in names or names.get("__torch_function__") not in inert for names in own)


def active_transform() -> str | None:
    """What watches or changes each operator of the present call. To all of these, the runtime is invisible."""
    if _C._are_functorch_transforms_active():
        return "torch.func"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch.jit.is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "a tracer"
    return "a mode that watches each operator" if _C._len_torch_dispatch_stack() else None
