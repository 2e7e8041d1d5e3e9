"""Real numbers from a GPU, held to the CPU's, where the host runs ahead of the device or beside other threads."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ortclip
import ortclip.torch
from ortclip.backends.stream import Stream
from ortclip.runtime.history import DEPTH
from ortclip.torch.distributed import DistributedTrainer
from tests.support import mlp, normal, parse, relative_error

pytestmark = pytest.mark.usefixtures("hardware")

ROWS, FEATURES, HIDDEN, CLASSES = 256, 1024, 64, 8
# The device stays behind the host by this many of its clock's cycles, or about 2 ms, for each step.
DELAY = 4_000_000


def step_of(*, fixed):
    model = mlp(FEATURES, HIDDEN, CLASSES)
    optimizer = ortclip.SGD(lr=0.01, momentum=0.9)
    return ortclip.transform(model, optimizer=optimizer, shapes={"batch": ROWS} if fixed else None)


def batches(sizes):
    """Their losses are far apart, so a step that reads another's batch shows."""
    for seed, rows in enumerate(sizes):
        x = normal(rows, FEATURES, seed=seed, scale=0.01 * (1 + seed % 7))
        yield {"x": x, "labels": np.random.default_rng(seed).integers(CLASSES, size=rows)}


def hold_up(trainer):
    """Keeps the trainer's stream busy, as a large model would."""
    with torch.cuda.stream(torch.cuda.ExternalStream(trainer._bound.session.memory.stream.address)):
        torch.cuda._sleep(DELAY)


def is_captured(trainer):
    return all(binding._graph is not None for binding in trainer._bound._bindings)


def assert_as_on_the_cpu(trainer, reports, step, sizes):
    reference = ortclip.Trainer(step, "cpu", fused=False)
    expected = [reference.step(batch) for batch in batches(sizes)]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([getattr(r, name) for r in run] for run in (reports, expected)), rtol=2e-4)
    state = trainer.state()
    for key, array in reference.state().items():
        assert relative_error(state[key], array) < 2e-4, key


def pinned(array):
    return torch.from_numpy(array).pin_memory().numpy()


@pytest.mark.parametrize("place", [np.array, pinned], ids=["pageable", "pinned"])
@pytest.mark.parametrize("kind", ["captured", "fixed", "growing"])
def test_queued_steps_whose_batches_are_overwritten_at_once(kind, place):
    count, step = 2 * DEPTH + 5, step_of(fixed=kind != "growing")
    sizes = [8 + 3 * n - 2 * n * (n % 5 > 1) for n in range(count)] if kind == "growing" else [ROWS] * count
    trainer, reports = ortclip.Trainer(step, "cuda", fused=True, capture=kind == "captured"), []
    for batch in [{name: place(x) for name, x in batch.items()} for batch in batches(sizes)]:
        hold_up(trainer)
        reports.append(trainer.step(batch))
        batch["x"][...], batch["labels"][...] = np.nan, 0
    assert is_captured(trainer) == (kind == "captured")
    assert_as_on_the_cpu(trainer, reports, step, sizes)


@pytest.mark.parametrize("capture", [False, True])
def test_a_step_is_queued_while_the_last_one_runs(capture):
    trainer, [batch] = ortclip.Trainer(step_of(fixed=True), "cuda", fused=True, capture=capture), batches([ROWS])
    assert [trainer.step(batch) for _ in range(4)][-1].updated
    stream = torch.cuda.ExternalStream(trainer._bound.session.memory.stream.address)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(250 * DELAY)
    held_up = stream.record_event()
    trainer.step(batch)
    assert not held_up.query()
    trainer.step(batch)  # but the host is at most one step ahead
    assert held_up.query()


@pytest.mark.parametrize("capture", [False, True])
def test_pytorch_tensors_that_are_still_being_written_and_are_overwritten_at_once(capture):
    step, sizes = step_of(fixed=True), [ROWS] * 20
    trainer, reports = ortclip.Trainer(step, "cuda", fused=True, capture=capture), []
    x = torch.empty(ROWS, FEATURES, device="cuda")
    assert trainer._bound._resident(x, trainer._inputs["x"]) is not None
    for index, batch in enumerate(batches(sizes)):
        source, labels = (torch.from_numpy(batch[name]).cuda() for name in ("x", "labels"))
        hold_up(trainer)
        torch.cuda._sleep(DELAY // 2)
        # Labels on the device visit the host, which would hide a missing wait for x.
        reports.append(trainer.step({"x": x.copy_(source), "labels": batch["labels"] if index % 2 else labels}))
        x.fill_(torch.nan)
    assert_as_on_the_cpu(trainer, reports, step, sizes)


def during_capture(monkeypatch, action):
    capture = Stream.capture
    monkeypatch.setattr(Stream, "capture", lambda self, queue: capture(self, lambda: (action(self), queue())))


def test_another_thread_pins_memory_during_the_capture(monkeypatch):
    step, sizes, kept, stop = step_of(fixed=True), [ROWS] * 6, [], threading.Event()
    trainer, allocated = ortclip.Trainer(step, "cuda", fused=True), threading.Condition()

    def allocate():
        while not stop.wait(0.002):
            kept.append(torch.empty(1 << 16, pin_memory=True))  # one that is kept cannot come from PyTorch's cache
            with allocated:
                allocated.notify_all()

    def await_two_allocations(_):
        with allocated:
            assert allocated.wait(10) and allocated.wait(10)

    during_capture(monkeypatch, await_two_allocations)
    with ThreadPoolExecutor(1) as other:
        allocating = other.submit(allocate)
        try:
            reports = [trainer.step(batch) for batch in batches(sizes)]
        finally:
            stop.set()
        allocating.result()
    assert is_captured(trainer)
    assert_as_on_the_cpu(trainer, reports, step, sizes)


@pytest.mark.parametrize("side", [0, 1])
def test_a_capture_that_fails_falls_back(monkeypatch, side):
    step, sizes, sides = step_of(fixed=True), [ROWS] * 6, itertools.count()

    def spoil(stream):
        if next(sides) == side:
            with pytest.raises(ortclip.Error, match="900"):
                stream.wait()

    trainer = ortclip.Trainer(step, "cuda", fused=True)
    during_capture(monkeypatch, spoil)
    reports = [trainer.step(batch) for batch in batches(sizes)]
    assert next(sides) == side + 1 and not any(binding._graph for binding in trainer._bound._bindings)
    assert_as_on_the_cpu(trainer, reports, step, sizes)


@pytest.mark.parametrize("capture", [False, None])
def test_each_step_from_another_thread(capture):
    step, sizes, reports = step_of(fixed=True), [ROWS] * 10, []
    trainer = ortclip.Trainer(step, "cuda", fused=True, capture=capture)
    for batch in batches(sizes):
        with ThreadPoolExecutor(1) as fresh:
            reports.append(fresh.submit(trainer.step, batch).result())
    assert is_captured(trainer) == (capture is None)
    assert_as_on_the_cpu(trainer, reports, step, sizes)


def test_an_optimizer_whose_gradients_move():
    """More places than the launcher keeps tables for, some of them twice."""
    ours, theirs = ([torch.tensor(normal(n, 40, seed=n), device="cuda") for n in (3, 50, 700)] for _ in range(2))
    optimizers = ortclip.torch.AdamW(ours, lr=0.01, weight_decay=0.1), torch.optim.AdamW(theirs, 0.01, weight_decay=0.1)
    gradients = [[0.001 * torch.randn_like(w) for w in ours] for _ in range(7)]
    for index in (0, 0, 1, 0, *range(7), 0, 6, 0):
        for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
            for w, gradient in zip(weights, gradients[index], strict=True):
                w.grad = gradient
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_one_rank_is_one_process(one_rank):
    step, sizes = step_of(fixed=False), [40, 90, 7, 90, 40, 40]
    trainer = DistributedTrainer(step, "cuda", fused=True)
    assert_as_on_the_cpu(trainer, [trainer.step(batch) for batch in batches(sizes)], step, sizes)


def test_one_rank_draws_fresh_masks_and_its_backward_pass_has_the_same(one_rank):
    graph = """g (float[n, 500] x) => (float y) <float rate = {0.25}, bool on = {1}> {
        h = Mul(x, w)  d = Dropout(h, rate, on)  y = ReduceSum<keepdims=0>(d)
    }"""
    ones, masks = np.ones((8, 500), np.float32), []
    step = ortclip.transform(parse(graph, w=ones), loss="y", optimizer=ortclip.SGD(lr=1), max_norm=None)
    trainer = DistributedTrainer(step, "cuda", fused=True)
    assert "Dropout" not in {node.op_type for node in trainer._passes.model.graph}
    for _ in range(3):
        before, loss = trainer.weights()["w"], trainer.step({"x": ones}).loss
        slope = before - trainer.weights()["w"]
        assert loss == pytest.approx((before * slope).sum(), abs=0.1)
        np.testing.assert_allclose(np.unique(np.round(slope, 3)), [0, 4 / 3], atol=1e-3)
        masks.append(slope.ravel() > 0.5)
    np.testing.assert_allclose(np.mean(masks, 1), 0.75, atol=0.035)  # 5 standard errors
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(3), atol=0.08)
