"""Each task's measure equals an independent library's, however the rows are cut into batches."""

import json

import jiwer
import numpy as np
import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics

import ortclip
from ortclip.fit.metrics import WordErrorRate
from ortclip.fit.model_spec import record
from tests.support import mlp, mlp_batch, normal, parse


def passing_on(dims, loss, classes=(), **options):
    """A trainer whose model gives its input back, so that a test chooses the predictions."""
    model = parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Mul(x, w) }}", w=np.ones(1, np.float32))
    step = ortclip.transform(model, loss=loss, train="w", **options)
    record(step, "id2label", dict(enumerate(classes)))
    return ortclip.Trainer(step, "cpu", threads=1)


def in_batches(trainer, size=7, **arrays):
    rows = range(0, len(arrays["x"]), size)
    return trainer.evaluate([{name: x[start : start + size] for name, x in arrays.items()} for start in rows])


@pytest.mark.parametrize("roles", ["BI", "I", "BIES"])
def test_entity_f1_is_seqevals(roles):
    tags, random = ["O", *(f"{role}-{kind}" for role in roles for kind in ("PER", "NEW-ORG"))], np.random.default_rng(0)
    meant = random.integers(len(tags), size=(40, 12))
    found = np.where(random.random(meant.shape) < 0.8, meant, random.integers(len(tags), size=meant.shape))
    is_word = random.random(meant.shape) < 0.7
    trainer = passing_on(f"batch, length, {len(tags)}", "cross_entropy", tags)
    result = in_batches(trainer, x=np.eye(len(tags))[found], labels=np.where(is_word, meant, -100))
    named = ([[tags[tag] for tag in row[own]] for row, own in zip(x, is_word, strict=True)] for x in (meant, found))
    assert result.entity_f1 == pytest.approx(seqeval.metrics.f1_score(*named)) and 0.3 < result.entity_f1 < 0.9


def test_several_labels_have_scikit_learns_averages():
    x, labels = normal(30, 4), (normal(30, 4) + normal(30, 4, seed=1) > 0.5).astype(np.float32)
    result = in_batches(passing_on("batch, 4", "bce_with_logits"), x=x, labels=labels)
    expected = [sklearn.metrics.f1_score(labels, x > 0, average=average) for average in ("macro", "micro")]
    assert [result.f1, result.micro_f1] == pytest.approx(expected)


def test_rank_correlation_is_scipys_with_ties():
    x, labels, trainer = (
        normal(30, 1).round(1),
        (normal(30, 1) + normal(30, 1, seed=1)).round(),
        passing_on("batch, 1", "mse"),
    )
    assert in_batches(trainer, x=x, labels=labels).spearman == pytest.approx(scipy.stats.spearmanr(x, labels)[0])
    assert in_batches(trainer, x=x, labels=0 * labels).spearman is None


def test_word_error_rate_is_jiwers():
    random, metric = np.random.default_rng(0), WordErrorRate()
    found, meant = ([" ".join(random.choice([*"abcd"], random.integers(low, 9))) for _ in range(30)] for low in (0, 1))
    tally = metric.tally(found[:9], meant[:9]) + metric.tally(found[9:], meant[9:])
    assert metric.scores(tally)["wer"] == pytest.approx(jiwer.wer(meant, found))


def test_a_run_reports_the_untuned_model_once_and_keeps_it_over_a_resume(tmp_path):
    step, held = ortclip.transform(mlp(), optimizer=ortclip.AdamW(lr=0.05)), mlp_batch(20, seed=1)
    options = {"validation": held, "checkpoint": tmp_path / "run.safetensors", "log": tmp_path / "run.jsonl"}
    before = ortclip.Trainer(step).evaluate(held)
    first = ortclip.train(ortclip.Trainer(step), mlp_batch(), epochs=2, **options)
    second = ortclip.train(ortclip.Trainer(step), mlp_batch(), epochs=3, resume=True, **options)
    assert first.untuned == second.untuned == before and second.validation.loss < before.loss
    records = [json.loads(line) for line in options["log"].read_text().splitlines()]
    assert [record["step"] for record in records] == [1, 1, 2, 2, 3, 3]
    assert [record.get("untuned_loss") for record in records] == [None, before.loss, None, None, None, None]
