"""Tests of Trainer on a real GPU provider, which test_placement.py runs under tools/cuda_dry_run.py.

No kernel runs, but memory is copied, and every launch, copy and wait is recorded.
"""

import ctypes
import gc
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from cuda_dry_run import recorded, variable

import ortclip
from ortclip.backends import stream
from ortclip.backends.rewrites.capture import can_be_replayed
from ortclip.runtime.providers import installed
from ortclip.runtime.session import Session
from ortclip.transforms.pipeline import update_step
from tests.autodiff.cases import CASES
from tests.autodiff.harness import differentiated
from tests.backends.models import NAMES, example, sizes
from tests.support import mlp, mlp_batch, normal, parse, same_bits

BACKEND = installed()[0]
BATCH = {"ids": np.arange(32), "labels": np.arange(32)}
cuda = pytest.mark.skipif(BACKEND.name != "cuda", reason="is about CUDA")
dynamic = pytest.mark.skipif(BACKEND.compiles, reason="needs dynamic sizes")


def layers(count, *, fixed=BACKEND.compiles, width=256, **options):
    nodes = " ".join(f"z{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(z{i})" for i in range(count))
    weights = {f"w{i}": normal(width, width) for i in range(count)}
    text = f"m (int64[batch] ids) => (float[batch, {width}] h{count}) {{ h0 = Gather(table, ids) {nodes} }}"
    model = parse(text, table=normal(1000, width), **weights)
    return ortclip.transform(model, loss="cross_entropy", shapes={"batch": 32} if fixed else None, **options)


def trainer_of(step, **options):
    return ortclip.Trainer(step, BACKEND.name, **{"fused": False} | options)


def work(action, *arguments):
    with recorded() as calls:
        action(*arguments)
    return calls


def crossing(calls):
    return sum(int(call[2]) for call in calls if call[0] == "copy" and call[1] != "on_device")


def held(counter="dry_allocated"):
    gc.collect()
    return variable(counter).value


def stream_of(trainer):
    return str(trainer._bound.session.memory.stream.address)


def test_state_and_reports_stay_on_the_device():
    before, step = held(), layers(2)
    trainer = trainer_of(step, device_id=1)
    assert trainer._bound.session.runtime.get_provider_options()[BACKEND.runtime_name]["device_id"] == "1"
    assert same_bits(trainer.state(), step.state)
    with recorded() as calls:
        reports = [trainer.step(BATCH) for _ in range(10)]
    assert "copy to_host" not in calls.summary() and crossing(calls) < 100_000
    assert work(lambda: reports[0].loss).summary()["copy to_host"] == 1
    assert work(lambda: [report.loss for report in reports]) == []
    reports.clear()
    del trainer
    assert held() == before


def on_device(array):
    return ort.OrtValue.ortvalue_from_numpy(array, BACKEND.memory(True))


def test_floats_on_the_device_do_not_visit_the_host():
    trainer, batch = trainer_of(ortclip.transform(mlp(), shapes={"batch": 16})), mlp_batch()
    trainer.step(batch)
    resident = batch | {"x": on_device(batch["x"])}
    assert crossing(work(trainer.step, resident)) == crossing(work(trainer.step, batch)) - batch["x"].nbytes
    with pytest.raises(ortclip.Error, match=r"\[16, 5\]"):
        trainer.step(batch | {"x": on_device(normal(16, 5))})


@cuda
@pytest.mark.parametrize("capture", [False, True])
def test_a_batch_is_uploaded_while_the_last_step_runs(capture):
    trainer, batch = trainer_of(ortclip.transform(mlp(), shapes={"batch": 16}), capture=capture), mlp_batch()
    trainer.step(batch)
    computing, steps = stream_of(trainer), [work(trainer.step, batch) for _ in range(4)]
    for earlier, calls in itertools.pairwise(steps):
        (_, last_step, where), (_, how, awaited), *uploads, uploaded, followed = calls[: 4 + len(batch)]
        # The host waits for an event from before the last step, and for nothing else.
        assert (how, where, calls.summary()["wait"]) == ("cudaEventSynchronize", computing, 1)
        assert earlier[0] == ["record", awaited, computing] and awaited != last_step
        assert uploaded[0] == "record" and uploaded[2] != computing and followed == ["follow", uploaded[1], computing]
        assert sorted(uploads) == sorted(
            ["copy", "to_device", str(x.nbytes), "pinned", uploaded[2]] for x in batch.values()
        )


@dynamic
def test_a_batch_leaves_that_of_the_last_step_alone():
    bound, sent = (trainer := trainer_of(ortclip.transform(mlp())))._bound, []
    for seed, rows in enumerate((4, 4, 4, 90, 3, 200, 200)):
        trainer.step(batch := mlp_batch(rows, seed=seed))
        sent.append((bound._bindings[1 - bound._side]._held[0]["x"], batch["x"].copy()))
        batch["x"][...] = 0
        assert all(np.array_equal(bound.session.memory.read(buffer), x) for buffer, x in sent[-2:])


@dynamic
def test_pinned_memory_is_twice_the_largest_batch():
    before, trainer = held("dry_pinned"), trainer_of(ortclip.transform(mlp()))
    trainer.step(mlp_batch(64))  # ROCm's provider takes some too
    at_first = held("dry_pinned")
    for rows in (*range(128, 6401, 64), 64):
        trainer.step(mlp_batch(rows))
    assert held("dry_pinned") - at_first == 2 * sum(x.nbytes for x in mlp_batch(6400 - 64).values())
    del trainer
    assert held("dry_pinned") == before


@cuda
def test_a_batch_on_the_device_is_copied_before_the_step_returns_and_beside_the_last_step():
    trainer, batch = trainer_of(ortclip.transform(mlp(), shapes={"batch": 16})), mlp_batch()
    trainer.step(batch)
    calls = work(trainer.step, batch | {"x": on_device(batch["x"])})
    [copy] = [call for call in calls if call[:2] == ["copy", "on_device"]]
    assert copy[4] != stream_of(trainer)
    assert [call for call in calls[calls.index(copy) :] if call[0] == "wait"] == [
        ["wait", "cudaStreamSynchronize", copy[4]]
    ]


@dynamic
@pytest.mark.parametrize("place", [np.asarray, on_device])
def test_a_token_out_of_range_is_refused(place):
    """CUDA's Gather returns zeros for it, where the CPU's fails."""
    trainer = trainer_of(layers(1))
    trainer.step(BATCH | {"ids": place(BATCH["ids"])})
    with pytest.raises(ortclip.Error, match="'ids' holds 1000"):
        trainer.step(BATCH | {"ids": place(BATCH["ids"] + 1000)})


@pytest.mark.skipif(BACKEND.compiles, reason="the stand-ins compile a program without outputs")
def test_evaluation_leaves_the_weights_on_the_device():
    trainer = trainer_of(layers(8))
    trainer.evaluate(BATCH)
    trainer.step(BATCH)
    assert 0 < crossing(work(trainer.evaluate, BATCH)) < 100_000


@cuda
def test_the_wait_is_for_the_step_s_own_stream_and_the_caller_keeps_its_device():
    ctypes.CDLL("libcudart.so.13").cudaSetDevice(0)
    second, current = trainer_of(layers(2), device_id=1), ctypes.c_int(-1)
    calls = work(second.step, BATCH) + work(second.state) + work(second.evaluate, BATCH)
    assert ["wait", "cudaStreamSynchronize", stream_of(second)] in calls
    assert ["wait", "cudaDeviceSynchronize", "0"] not in calls
    ctypes.CDLL("libcudart.so.13").cudaGetDevice(ctypes.byref(current))
    assert current.value == 0


@cuda
@pytest.mark.parametrize("fixed", [False, True])
def test_no_context_is_opened_on_another_gpu(fixed):
    def life():
        trainer = trainer_of(layers(2, fixed=fixed), device_id=1, fused=True)
        assert trainer.step(BATCH).loss == 0 and trainer.state() and trainer.evaluate(BATCH)
        del trainer
        gc.collect()

    gc.collect()
    variable("dry_contexts").value = 0
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(life).result()
    assert variable("dry_contexts").value == 1 << 1


@cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_step_waits_once_and_with_fixed_sizes_is_one_graph(name):
    model, batch, options = example(name)
    free = trainer_of(ortclip.transform(model, precision="fp16", **options))
    free.step(batch)
    assert work(free.step, batch).summary()["wait"] == 1
    step = ortclip.transform(model, precision="fp16", shapes=sizes(name), **options)
    fixed = trainer_of(step)
    assert not sends_from_the_host(work(fixed.step, batch))
    counts = work(fixed.step, batch).summary()
    assert (counts["graph"], counts["wait"], counts["launches"]) == (1, 1, 0)


def sends_from_the_host(calls):
    """For a kernel of the first captured graph. A constant output is sent too, at the end, and fails the capture."""
    captured = calls[calls.index(["capture", "begins"]) : calls.index(["capture", "ends"])]
    last = max((index for index, call in enumerate(captured) if call[0] in ("kernel", "library")), default=0)
    return ["copy", "to_device"] in [call[:2] for call in captured[:last]]


@cuda
def test_no_kernel_that_is_held_fit_for_capture_sends_from_the_host():
    watched = 0
    for case in CASES:
        model = ir.from_proto(differentiated(case.model()[0]))
        if not all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs):
            continue
        try:
            session = Session(model, replace(BACKEND, capture=True), threads=1, fused=False)
        except ortclip.Error:  # some node is on the host
            continue
        if not session.inputs_on_host() and all(map(can_be_replayed, session.model.graph)):
            binding, allocate = session.binding(queued=True), session.memory.allocate
            binding.take({x.name: allocate(x.shape.numpy(), x.dtype.numpy()) for x in session.model.graph.inputs})
            binding.leave(session.outputs)
            binding.run()
            with recorded() as calls, suppress(ortclip.Error):
                binding.capture()
            assert not sends_from_the_host(calls), case.body
            watched += 1
    assert watched > 150


@cuda
def test_a_step_that_cannot_be_captured_runs_as_usual(recwarn):
    for node in ("y = Atan(h)", "y = Dropout(h, rate, on)"):
        text = (
            f"g (float[4, 3] x) => (float[4, 3] y) <float rate = {{0.5}}, bool on = {{1}}> {{ h = Mul(x, w) {node} }}"
        )
        trainer = trainer_of(ortclip.transform(parse(text, w=normal(3)), loss="mse"))
        counts = work(trainer.step, {"x": normal(4, 3), "labels": normal(4, 3)}).summary()
        assert counts["kernel"] > 10 and "graph" not in counts
    assert not recwarn


@cuda
def test_a_captured_step_of_many_tensors_runs_once_from_any_thread():
    captured = trainer_of(layers(40, fixed=True, width=32), capture=True)
    thread = threading.Thread(target=captured.step, args=(BATCH,))
    counts = work(lambda: (thread.start(), thread.join())).summary()
    assert (counts["graph"], counts["launches"]) == (1, 0)


@contextmanager
def during_capture(action):
    hook, callback = variable("dry_on_capture", ctypes.c_void_p), ctypes.CFUNCTYPE(None)(action)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


def allocate_pinned():
    return ctypes.CDLL("libcudart.so.13").cudaHostAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64), 0)


@cuda
def test_another_thread_may_allocate_during_a_capture():
    """As a DataLoader's does, to pin memory."""
    trainer, statuses = trainer_of(layers(2, fixed=True)), []
    with (
        ThreadPoolExecutor(1) as other,
        during_capture(lambda: statuses.append(other.submit(allocate_pinned).result())),
    ):
        trainer.step(BATCH)
    assert statuses == [0, 0] and work(trainer.step, BATCH).summary()["graph"] == 1


@cuda
@pytest.mark.parametrize("side", [0, 1])
def test_a_capture_that_fails_leaves_the_stream_usable(side):
    step, sides = layers(2, fixed=True), itertools.cycle(range(2))
    with during_capture(lambda: next(sides) == side and allocate_pinned()):
        trainer = trainer_of(step)
        trainer.step(BATCH)
    for _ in range(2):
        counts = work(trainer.step, BATCH).summary()
        assert counts["kernel"] > 10 and "graph" not in counts
    with during_capture(allocate_pinned), pytest.raises(ortclip.Error, match="could not be captured"):
        trainer_of(step, capture=True)


def sent_from_pageable_memory(calls):
    return [call for call in calls if call[0] == "copy" and call[3] == "pageable"]


@cuda
@pytest.mark.parametrize("capture", [False, True])
def test_a_steady_step_uploads_no_table(capture):
    before, trainer = held(), trainer_of(layers(3, fixed=True), fused=True, capture=None if capture else False)
    first = work(trainer.step, BATCH)
    assert any(name.startswith("ortclip_many") for name, _ in first.commonest(100))
    for _ in range(3):
        trainer.step(BATCH)
    steady = first[first.index(["capture", "begins"]) : first.index(["capture", "ends"])] if capture else []
    later = [work(trainer.step, BATCH) for _ in range(4)]
    assert all(("graph" in calls.summary()) == capture for calls in later)
    assert not sent_from_pageable_memory(itertools.chain(steady, *later))
    del trainer
    assert held() == before


@cuda
def test_a_table_follows_tensors_that_move_and_takes_no_more_memory():
    """As the PyTorch optimizers run their update: one binding, of which the gradients change."""
    step = update_step({name: normal(300) for name in "abc"}, optimizer="adamw")
    session = Session(step.model, replace(BACKEND, capture=False), threads=1, fused=True)
    binding, allocate = session.binding(), session.memory.allocate
    binding.take({x.name: allocate(x.shape.numpy(), x.dtype.numpy()) for x in session.model.graph.inputs})
    binding.give({y.name: allocate(y.shape.numpy(), y.dtype.numpy()) for y in session.model.graph.outputs})
    gradients = [allocate([300], np.dtype(np.float32)) for _ in range(9)]
    addresses, uploads, memory = {gradient.address for gradient in gradients}, [], set()
    for index in (0, 0, 1, 0, 1, *range(2, 9), 0, 8, 0):
        binding.take({"b.grad": gradients[index]})
        uploads.append(bool(sent_from_pageable_memory(work(binding.run))))
        table = variable("dry_table", ctypes.POINTER(ctypes.c_int64))
        assert next(word for word in table[:64] if word in addresses) == gradients[index].address
        memory.add(held())
    assert uploads == [True, False, True, False, False, *[True] * 8, False, False] and len(memory) == 1
    # A graph's table stays as it is, and the session still runs beside it, as it must when the other side's fails.
    captured, kept = session.binding(queued=True), table[:16]
    captured.take(binding._held[0])
    captured.give(binding._held[1])
    captured.capture()
    address = variable("dry_table").value
    for gradient in gradients[1:]:
        binding.take({"b.grad": gradient})
        binding.run()
    assert (ctypes.c_int64 * 16).from_address(address)[:] == kept


@cuda
def test_pinned_memory_is_flat_over_30_000_steps():
    """The provider's LSTM takes pinned memory in each run, and gives it back only in one that waits."""
    text = """m (float[5, batch, 4] x) => (float[5, 1, batch, 3] y) {
        h = LSTM <hidden_size = 3> (x, w, r)  y = Mul(h, scale) }"""
    model = parse(text, w=normal(1, 12, 4), r=normal(1, 12, 3), scale=normal(3))
    trainer = trainer_of(ortclip.transform(model, loss="mse", optimizer="sgd", freeze=["w", "r"]))
    bound, batch, pinned = trainer._bound, {"x": normal(5, 2, 4), "labels": normal(5, 1, 2, 3)}, []
    assert "cudnnRNNForward" in dict(work(trainer.step, batch).commonest(100))
    for _ in range(3):
        for _ in range(10_000):
            bound.run(batch)
        pinned.append(held("dry_pinned"))
    assert len(set(pinned)) == 1


def with_driver(version):
    """In a process of its own, which has compiled nothing. Returns whether it has kernels, or why not."""
    script = f"""if True:
        from tests.backends.on_dry_run import *
        variable("dry_driver_version", ctypes.c_int).value = {version}
        try:
            print(trainer_of(layers(1), fused=True).fused)
        except ortclip.Error as error:
            print(error)"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


@cuda
def test_kernels_are_assembled_for_the_driver():
    """For an H100, Triton 3.9 would take its ptxas of CUDA 13."""
    assert with_driver(12040) == "True"
    assert re.search(r"the driver is for CUDA 11\.8, .* ptxas .* 12\.", with_driver(11080))


@pytest.mark.parametrize("version", [6, 7])
@pytest.mark.skipif(BACKEND.name == "cuda", reason="is about HIP")
def test_hip_is_the_one_that_the_provider_links(version, tmp_path, monkeypatch):
    """Both are installed. A stream of one would mean nothing to the other."""
    (tmp_path / "capi").mkdir()
    provider = tmp_path / f"capi/libonnxruntime_providers_{BACKEND.name}.so"
    provider.write_bytes(f"\0libamdhip64.so.{version}\0".encode())
    monkeypatch.setattr(ort.__spec__, "origin", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(stream, "_library", lambda name, *others: name)
    assert stream.hip_library() == f"libamdhip64.so.{version}"


@cuda
def test_memory_is_that_of_the_largest_batch_whatever_came_before():
    def peak(*rows):
        before, trainer = held(), trainer_of(layers(8), fused=True)
        calls = [work(trainer.step, {name: np.zeros(n, np.int64) for name in BATCH}) for n in rows]
        assert len({call.summary()["kernel"] for call in calls}) == 1
        return held() - before

    alone = peak(8000)
    assert alone == peak(8000, 8000, 8000) == peak(4000, 5000, 6000, 7000, 8000, 5000)
    assert alone < 13 * 8000 * 256 * 4  # nine activations for the backward pass, the state, and two in passing


@cuda
def test_a_float16_convolution_may_use_tensor_cores_and_float32_stays_float32():
    """With use_tf32=0 the provider rejects every tensor-core engine, and builds the operation again."""
    text = "m (float[8, 16, 16, 16] x) => (float[8, 16, 16, 16] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    model, x = parse(text, w=normal(16, 16, 3, 3)), np.zeros((8, 16, 16, 16), np.float32)

    def operations_built(precision, offered):
        variable("dry_tensor_cores", ctypes.c_int).value = offered
        trainer = trainer_of(ortclip.transform(model, loss="mse", precision=precision))
        return work(trainer.step, {"x": x, "labels": x}).count(["descriptor", "15"])

    assert operations_built("fp32", 1) > operations_built("fp32", 0)
    for precision in ("fp16", "bf16"):
        assert operations_built(precision, 1) == operations_built(precision, 0) > 0


@dynamic
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=cuda)])
def test_logits_of_2_to_the_31_elements_are_refused_before_anything_runs(fused):
    model = parse("m (float[b, n, 4] x) => (float[b, n, 151936] y) { y = MatMul(x, w) }", w=normal(4, 151936))
    wide = trainer_of(ortclip.transform(model, loss="cross_entropy"), fused=fused)
    for action in (wide.step, wide.evaluate, wide.predict):
        rows = 8 if fused and action == wide.step else 2  # the kernels hold a quarter of the logits at a time
        batch = {"x": np.zeros((rows, 8192, 4), np.float32), "labels": np.zeros((rows, 8192), np.int64)}
        with recorded() as calls, pytest.raises(ortclip.Error, match="2,489,319,424 elements"):
            action(batch)
        assert not calls.summary()["launches"] or (fused and action != wide.step)  # a new session tries its kernels
    assert work(wide.step, {name: x[:, :16] for name, x in batch.items()}).summary()["kernel"]


@cuda
def test_running_out_of_memory_says_truly_whether_the_state_has_changed(tmp_path):
    capacity, step = variable("dry_capacity"), layers(3, width=1024, optimizer="lamb")
    whole, trainer = capacity.value, trainer_of(step)
    trainer.save(tmp_path / "saved.safetensors")
    # The kernels that run before the first write in place, which is a select over a large tensor.
    before = held()
    kernels = [call for call in work(trainer.step, BATCH) if call[0] == "kernel"]
    needed = held() - before
    safe = next(i for i, call in enumerate(kernels) if "Tenary" in call[1] and int(call[2]) >= 1000)
    outcomes = set()
    try:
        for room in np.linspace(0, needed, 12, dtype=int).tolist():
            capacity.value = whole
            trainer = trainer_of(step)
            capacity.value = held() + room
            with recorded() as calls:
                try:
                    trainer.step(BATCH)
                    outcomes.add("done")
                    continue
                except ortclip.Error as error:
                    message = str(error)
            outcomes.add("spoilt" if "partly" in message else "unchanged")
            assert "partly" in message or calls.summary().get("kernel", 0) <= safe
            if "partly" in message:
                with pytest.raises(ortclip.Error, match="Load a checkpoint"):
                    trainer.save(tmp_path / "saved.safetensors")
                trainer.load(tmp_path / "saved.safetensors")
            assert same_bits(trainer.state(), step.state)
    finally:
        capacity.value = whole
    assert outcomes == {"unchanged", "spoilt", "done"}


@pytest.mark.skipif(BACKEND.name != "migraphx", reason="is about MIGraphX")
def test_a_step_that_migraphx_leaves_to_the_cpu_is_refused():
    nodes = " ".join(f"h{i + 1} = Shrink(h{i})" for i in range(12))
    model = parse(f"g (float[4, 3] h0) => (float[4, 3] y) {{ {nodes}  y = Mul(h12, w) }}", w=normal(3))
    with pytest.raises(ortclip.Error, match="left the whole model to the CPU"):
        trainer_of(ortclip.transform(model, loss="mse"))
