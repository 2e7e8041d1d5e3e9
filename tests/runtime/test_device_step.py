"""The logic of a step on a GPU, run on the CPU provider so that it has numbers to be held to."""

import copy
import dataclasses

import numpy as np
import onnxruntime as ort
import pytest

import ortclip
from ortclip.fit import trainer as trainer_module
from ortclip.runtime.device import bind_on_device
from ortclip.runtime.history import DEPTH
from tests.support import mlp, mlp_batch, same_bits

POISONED = mlp_batch() | {"x": np.full((16, 6), np.nan, np.float32)}


@pytest.fixture
def pair(monkeypatch):
    """A trainer that works as on a GPU, and a usual one."""
    step = ortclip.transform(mlp(), report="grad_norm")
    usual = ortclip.Trainer(step, "cpu")
    monkeypatch.setattr(trainer_module, "bind", bind_on_device)
    return ortclip.Trainer(step, "cpu"), usual


def test_old_reports_keep_their_own_values(pair):
    batches = [POISONED if seed == 3 else mlp_batch(seed=seed) for seed in range(2 * DEPTH + 5)]
    late, expected = ([trainer.step(batch) for batch in batches] for trainer in pair)
    assert [repr(report) for report in late] == [repr(report) for report in expected]
    assert type(late[0].loss) is float and late[3].skipped is True and late[0].extras
    assert same_bits(pair[0].state(), pair[1].state())


def test_nothing_is_fetched_until_it_is_read(pair, monkeypatch):
    trainer, fetched = pair[0], []
    read = trainer._bound.read
    monkeypatch.setattr(trainer._bound, "read", lambda key: fetched.append(key) or read(key))
    reports = [trainer.step(mlp_batch()) for _ in range(DEPTH)]
    assert fetched == []
    assert dataclasses.asdict(copy.deepcopy(reports[0])) == dataclasses.asdict(pair[1].step(mlp_batch()))
    assert all(report.updated for report in reports) and len(fetched) == 1
    assert not hasattr(reports[0], "los")


def test_a_stall_is_noticed_though_nobody_reads_a_report(pair):
    taken = [0, 0]
    for index, trainer in enumerate(pair):
        with pytest.raises(ortclip.Error, match="in a row were skipped"):
            for taken[index] in range(1000):
                trainer.step(POISONED)
    assert taken[1] <= taken[0] <= taken[1] + DEPTH


@pytest.mark.parametrize("ran", [False, True])
def test_an_interrupt_leaves_a_whole_number_of_steps(pair, monkeypatch, ran):
    trainer, usual = pair
    run = ort.InferenceSession.run_with_iobinding

    def interrupted(*arguments):
        if ran:
            run(*arguments)
        raise KeyboardInterrupt

    first = trainer.step(mlp_batch())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ort.InferenceSession, "run_with_iobinding", interrupted)
        trainer.step(mlp_batch())
    expected = [usual.step(mlp_batch()) for _ in range(2 + ran)]
    assert [first, trainer.step(mlp_batch())] == [expected[0], expected[-1]]
    assert same_bits(trainer.state(), usual.state())


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [ort.OrtValue.ortvalue_from_numpy, OnlyDLPack])
def test_batches_need_not_be_arrays(pair, wrap):
    expected = ortclip.Trainer(ortclip.transform(mlp()), "cpu").step(mlp_batch()).loss
    for trainer in pair:
        assert trainer.step({name: wrap(array) for name, array in mlp_batch().items()}).loss == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": True}, "needs the provider 'cuda'"),
        ({"device_id": 1}, "several devices"),
        ({"device_id": -1}, "least"),
    ],
)
def test_options_for_a_gpu_are_refused_on_the_cpu(options, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.Trainer(ortclip.transform(mlp()), "cpu", **options)
