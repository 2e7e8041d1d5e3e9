"""The backend of torch.compile, and how ORTModule drives Dynamo."""

import copy
import gc
import importlib.metadata
import logging
import tomllib
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortclip
from ortclip.torch import DebugOptions, ORTModule, backend, versions
from ortclip.torch.module import gradient_stops, markers
from ortclip.torch.operators import translations
from tests.torch.twins import Function, Twins, gradients, node_names, rows

LOGGER = logging.getLogger(__name__)
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: -dy)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


def compiled_twins(module, **options):
    """As `Twins`, with the backend in the wrapper's place."""
    torch.compiler.reset()
    twins = Twins(module)
    twins.ours = copy.deepcopy(module)
    twins.ours.compile(backend=backend, **options)
    return twins


def test_the_entry_point_and_the_range_of_versions_are_declared():
    point = importlib.metadata.EntryPoint("ortclip", PROJECT["entry-points"]["torch_dynamo_backends"]["ortclip"], "")
    assert point.load() is backend
    assert PROJECT["optional-dependencies"]["torch"] == [f"torch>={versions.OLDEST},<{versions.FIRST_UNTESTED}"]


def test_the_backend_is_found_by_its_name():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="ortclip"):
        pytest.skip("needs ortclip installed from this source")
    layer = nn.Linear(4, 2)
    y = torch.compile(layer, backend="ortclip")(rows(3, 4))
    torch.testing.assert_close(y, layer(rows(3, 4)))
    assert y.grad_fn.name() == "ORTFunctionBackward"


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_backend_follows_changing_sizes_and_numbers(dynamic):
    def forward(self, x, gain, share):
        return F.dropout(self.norm(self.layer(x)), share) * gain / x.shape[0]

    twins = compiled_twins(Function(forward, norm=nn.BatchNorm1d(4)), dynamic=dynamic, options={"fallback": False})
    for size, gain in ((3, 0.5), (5, 0.7), (6, 0.9)):
        assert twins.agree(rows(size, 4), gain, gain / 2, tolerance=1e-4).grad_fn.name() == "ORTFunctionBackward"


def test_views_survive_a_graph_break():
    def forward(self, x):
        y = self.layer(x).T * 2
        first, second, turned = y[:3], y[1:], y + 1
        torch._dynamo.graph_break()
        first.mul_(3)
        return second + turned.T.view(-1).sum()

    assert "ORTFunctionBackward" in node_names([compiled_twins(Function(forward)).agree(rows(5, 4))])


def test_a_whole_training_step_under_the_backend():
    def step(module, x):
        (loss := module(x).square().mean()).backward()
        return loss.item()

    torch.compiler.reset()
    ours, plain = (Function(lambda self, x: self.layer(x).tanh()) for _ in range(2))
    assert torch.compile(step, backend=backend)(ours, rows(3, 4)) == pytest.approx(step(plain, rows(3, 4)))
    torch.testing.assert_close(gradients(ours), gradients(plain))


@pytest.mark.slow
def test_the_backend_under_distributed_data_parallel(tmp_path):
    torch.compiler.reset()
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        plain = Function(
            lambda self, x: self.last(self.layer(x).tanh()),
            last=nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600)),
        )
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=1)
        for module in (torch.compile(parallel, backend=backend), plain):
            for size in (3, 5):
                module(rows(size, 4)).square().mean().backward()
        torch.testing.assert_close(gradients(parallel.module), gradients(plain))
    finally:
        torch.distributed.destroy_process_group()


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="no option or mode 'fast'"):
        torch.compile(lambda x: x + 1, backend=backend, options={"fast": True})(rows(2))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_self_check_sees_a_lost_gradient(monkeypatch, compiled):
    """The fault is in the lowering, so the lowered graph cannot show it."""
    dispatch = gradient_stops.GradientStops.__torch_dispatch__

    def faulty(self, func, types, args=(), kwargs=None):
        if func is markers.WHOLE:
            args = ([*args[0][:-1], markers.STOP(args[0][-1])], *args[1:])
        return dispatch(self, func, types, args, kwargs)

    monkeypatch.setattr(gradient_stops.GradientStops, "__torch_dispatch__", faulty)
    module = Function(lambda self, x: self.layer(x).tanh())
    twins = compiled_twins(module) if compiled else Twins(module, DebugOptions(), fallback=True)
    with pytest.warns(UserWarning, match="'layer.bias' gets no gradient"):
        twins.agree(rows(3, 4))


def reverses_an_early_view(self, x):
    """Dynamo believes that the view still needs no gradient, and so keeps only the Function's forward pass."""
    view = (whole := torch.zeros(3, 4))[:2]
    whole.add_(self.layer(x))
    return Reversed.apply(view)


def loses_a_weight_when_compiled(self, x):
    self.calls += 1
    return self.norm(x) @ (self.layer.weight.detach() if torch.compiler.is_compiling() else self.layer.weight)


@pytest.mark.parametrize(
    ("forward", "message"),
    [(reverses_an_early_view, "autograd Function"), (loses_a_weight_when_compiled, "gradient of 'layer.weight'")],
)
def test_the_self_check_sees_what_dynamo_loses(forward, message):
    twins = Twins(Function(forward, calls=0, norm=nn.BatchNorm1d(4)), DebugOptions(), fallback=True)
    with pytest.warns(UserWarning, match=f"recording of it loses .*{message}"):
        for _ in range(2):
            twins.agree(rows(3, 4))
    assert twins.ours.calls == twins.plain.calls
    ours = ORTModule(twins.plain, fallback=False)
    for _ in range(2):
        with pytest.raises(ortclip.Error, match=message):
            ours(rows(3, 4))


def test_the_self_check_sees_a_small_gradient_that_is_lost(monkeypatch):
    monkeypatch.setitem(translations.TRANSLATIONS, torch.ops.aten.abs.default, translations.detach)
    module = Function(lambda self, x: self.layer(x) + 1e-3 * self.gain.abs(), gain=nn.Parameter(torch.ones(4)))
    with pytest.warns(UserWarning, match="aten.abs"):
        Twins(module, DebugOptions(), fallback=True).agree(rows(3, 4))


def test_the_modules_own_run_in_the_self_check_is_undone():
    def forward(self, x):
        self.calls, self.last = self.calls + 1, getattr(self, "last", 0) + x.mul_(2).sum()
        return F.dropout(self.norm(self.layer(x))) * self.calls

    found = []
    for module in Twins(Function(forward, calls=1, norm=nn.BatchNorm1d(4)), DebugOptions()):
        torch.manual_seed(0)
        y = module(x := rows(3, 4))
        found.append((y, x, module.calls, module.last, module.state_dict(), torch.rand(1)))
    torch.testing.assert_close(*found)


def test_ties_in_a_sort_are_no_disagreement():
    def forward(self, x):
        keys = (x[:, 0] > 0).float()
        return self.layer(x)[keys.argsort()], self.layer(x)[keys.topk(9).indices]

    ours, x = ORTModule(Function(forward), fallback=False), rows(200, 4)
    torch.testing.assert_close(ours(x)[0], ours.layer(x)[(x[:, 0] > 0).float().argsort(stable=True)])


def test_the_self_check_leaves_no_trace():
    def forward(self, x):
        self.calls.append(1)
        return checkpoint(lambda x: F.dropout(self.norm(self.layer(x.mul(2)))), x.relu_(), use_reentrant=True)

    found = []
    for module in Twins(Function(forward, calls=[], norm=nn.LayerNorm(4)), DebugOptions(), fallback=True):
        torch.manual_seed(0)
        y = module(x := rows(3, 4).requires_grad_() * 1)
        found.append((y, x, module.calls, torch.rand(1)))
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore:ORTModule leaves")
def test_a_function_whose_apply_was_bound_earlier():
    reverse = Reversed.apply
    Twins(Function(lambda self, x: reverse(self.layer(x)) + 3 * self.layer(x)), fallback=True).agree(rows(3, 4))


@pytest.mark.filterwarnings("ignore:ORTModule leaves")
def test_a_second_derivative_through_a_function():
    twins = Twins(Function(lambda self, x: Cubed.apply(self.layer(x))), fallback=True)
    for module in twins:
        x = rows(3, 4).requires_grad_()
        torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()
    torch.testing.assert_close(gradients(twins.ours), gradients(twins.plain))


def test_a_number_that_leaves_the_graph_keeps_its_digits():
    twins = Twins(Function(lambda self, x: (self.layer(x), self.layer(x).sum().item() / 3)).double())
    ours, plain = (module(rows(3, 4).double())[1] for module in twins)
    assert ours == pytest.approx(plain, rel=1e-12)


def test_many_modules_of_one_class_all_get_their_graphs():
    """Dynamo would stop at 8 graphs for one function."""
    for width in range(1, 11):
        assert ORTModule(nn.Linear(4, width), fallback=False)(rows(3, 4)).grad_fn.name() == "ORTFunctionBackward"


@pytest.mark.slow
def test_a_module_that_needs_a_graph_for_each_call_says_so():
    twins = Twins(Function(lambda self, x, name: self.layer(x) * len(name)), fallback=True)
    with pytest.warns(UserWarning, match="nearly every call.*args"):
        for length in range(12):
            y = twins.agree(rows(3, 4), "a" * length)
    assert "ORTFunctionBackward" in node_names([y]) and twins.exports == 9


def test_a_counter_of_steps_needs_no_graph_for_each():
    def forward(self, x):
        self.steps += 1
        return self.layer(x) * self.steps

    twins = Twins(Function(forward, steps=1))
    for _ in range(5):
        twins.agree(rows(3, 4))
    assert (twins.ours.steps, twins.exports) == (6, 2)


def test_the_layers_of_a_sequential_run_in_the_runtime_around_a_graph_break():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), Function(lambda self, x: x if x.sum() > 0 else -x)), fallback=True)
    with pytest.warns(UserWarning, match="branch"):
        assert "AddmmBackward0" not in node_names([twins.agree(rows(3, 4))])


@pytest.mark.slow
def test_a_transformer_layer_in_inference_stays_in_the_runtime():
    twins = Twins(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval())
    with torch.no_grad():
        twins.agree(rows(2, 3, 4))
    assert torch.backends.mha.get_fastpath_enabled()


def test_gradients_that_are_turned_on_under_no_grad():
    def in_a_block(self, x):
        with torch.enable_grad():
            return self.layer(x)

    for forward in (in_a_block, lambda self, x: torch.enable_grad()(self.layer)(x)):  # Dynamo fails on the second
        with torch.no_grad(), pytest.warns(UserWarning, match="Python code"):
            assert ORTModule(Function(forward))(rows(3, 4)).requires_grad


def test_a_log_breaks_no_graph_and_a_print_happens_on_every_call(capsys):
    Twins(Function(lambda self, x: LOGGER.info("called") or self.layer(x))).agree(rows(3, 4))
    ours = ORTModule(Function(lambda self, x: print("called") or self.layer(x)))
    with pytest.warns(UserWarning, match="print"):
        assert "ORTFunctionBackward" in node_names([ours(rows(3, 4)), ours(rows(3, 4))])
    assert capsys.readouterr().out == "called\n" * 2


def test_dynamos_settings_stay_as_they_were():
    before = torch._dynamo.config.get_config_copy()
    Twins(nn.Linear(4, 2)).agree(rows(3, 4))
    assert torch._dynamo.config.get_config_copy() == before


def test_an_assertion_keeps_its_type():
    def forward(self, x):
        assert x.sum() > 0
        return self.layer(x)

    with warnings.catch_warnings(action="ignore"), pytest.raises(AssertionError):
        ORTModule(Function(forward))(-torch.ones(3, 4))


def test_a_wrapper_inside_another_and_as_an_attribute_of_its_module():
    """The second is what accelerate does in mixed precision."""
    inner = ORTModule(nn.Linear(4, 4), fallback=False)
    ours = ORTModule(Function(lambda self, x: self.inner(self.layer(x)), inner=inner), fallback=False)
    ours._original_forward = ours.forward
    torch.testing.assert_close(y := ours(rows(3, 4)), inner.module(ours.layer(rows(3, 4))))
    assert "AddmmBackward0" not in node_names([y])


def test_a_buffer_is_not_refused_for_pytorchs_own_attribute():
    def forward(self, x):
        return self.layer(x) * (self.scale if self.mode == "persistent" else 1)

    Twins(Function(forward, scale=nn.Buffer(rows(4)), mode="persistent")).agree(rows(3, 4))


def test_a_module_that_is_dropped_is_freed():
    ours = ORTModule(nn.Linear(4, 2))
    ours(rows(3, 4))
    weight = weakref.ref(ours.weight)
    del ours
    gc.collect()
    assert weight() is None


def test_fallback_false_refuses_a_graph_break():
    with pytest.raises(ortclip.Error, match=r"fallback=False.*test_backend.py:\d+"):
        ORTModule(Function(lambda self, x: x if self.layer(x).sum() > 0 else -x), fallback=False)(rows(3, 4))


@pytest.mark.filterwarnings("ignore:ORTModule leaves")
def test_a_function_that_is_kept_from_dynamo_sees_a_change_between_the_passes():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: dy * scale)

    apply = torch.compiler.disable(lambda x: Scaled.apply(x))
    twins = Twins(Function(lambda self, x: apply(self.layer(x))), fallback=True)
    for module in twins:
        scale = 1
        loss = module(rows(3, 4)).sum()
        scale = 2
        loss.backward()
    torch.testing.assert_close(gradients(twins.ours), gradients(twins.plain))
