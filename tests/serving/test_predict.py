"""`predict` and `evaluate`, against a model's outputs on the stock runtime."""

import json

import numpy as np
import onnx
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
import torch

import ortclip
from tests.data import small
from tests.support import infer, mlp, mlp_batch, normal, parse

REVIEWS = small.reviews(40)
TEXTS = [row["review"] for row in REVIEWS]


def alone(model, texts):
    """The first output for each text, as a batch of its own."""
    for text in texts:
        ids = np.array([[small.WORDS.index(word) for word in ("[CLS]", *text.split(), "[SEP]")]])
        yield next(iter(infer(model, input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0).values()))[0]


def test_classes_from_a_tuned_model_on_the_command_line(run, tmp_path):
    model, data = small.encoder(tmp_path / "base"), small.json_lines(tmp_path / "reviews.jsonl", *REVIEWS)
    options = {"text": "review", "label": "mood"}
    done = ortclip.train(model, data, **options, validation=data, epochs=9, output=(tuned := model.with_name("t.onnx")))
    shares = scipy.special.softmax(list(alone(tuned, TEXTS)), axis=1)
    code, out, _ = run("predict", str(tuned), "--data", str(data), "--text", "review")
    assert code == 0 and list(map(json.loads, out.splitlines())) == [
        {"label": ["negative", "positive"][row.argmax()], "score": pytest.approx(row.max(), abs=1e-5)} for row in shares
    ]
    assert run("predict", str(tuned), "--data", str(data), "-o", "out.jsonl")[:2] == (0, "")
    assert (tmp_path / "out.jsonl").read_text() == out
    assert "is also an input" in run("predict", str(tuned), "--data", str(data), "-o", str(data))[2]

    measured = json.loads(run("evaluate", str(tuned), "--data", str(data), "--label", "mood", "--json")[1])
    assert measured == pytest.approx(done.validation.measures() | {"rows": 40}, rel=1e-5)
    assert measured["loss"] == pytest.approx(sklearn.metrics.log_loss([row["mood"] for row in REVIEWS], shares), 1e-5)
    with pytest.warns(UserWarning, match="untrained"):
        assert ortclip.evaluate(model, data, **options).loss == pytest.approx(done.untuned.loss, rel=1e-5)
    with pytest.raises(ortclip.Error, match="none of the classes"):
        ortclip.evaluate(tuned, {"review": TEXTS[:2], "mood": ["positive", "mixed"]}, **options)


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "LogSoftmax"])
def test_a_score_is_a_probability_whatever_the_model_ends_in(ending):
    x, w = normal(5, 4), normal(4, 3)
    model = parse(f"g (float[2, 4] x) => (float[2, 3] y) {{ z = MatMul(x, w)  y = {ending}(z) }}", w=w)
    shares = scipy.special.softmax(x @ w, axis=1)
    expected = [{"label": str(row.argmax()), "score": pytest.approx(row.max(), rel=1e-5)} for row in shares]
    assert ortclip.predict(model, {"x": x}) == expected


def test_amounts_of_a_quantized_model_do_not_depend_on_the_batch():
    graph = """g (float[batch, 4] x) => (float[batch, 1] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  whole = MatMulInteger(q, w, zero)
        wide = Cast<to=1>(whole)  y = Mul(wide, scale) }"""
    model, x = parse(graph, w=np.uint8([[1], [2], [3], [4]])), normal(6, 4) * np.float32([[1], [99]] * 3)
    assert ortclip.predict(model, {"x": x}) == [{"value": infer(model, x=row[None])["y"].item()} for row in x]


def test_tags(tmp_path):
    model, words = small.encoder(tmp_path), [text.split() for text in TEXTS]
    kinds = {"B-GOOD": small.GOOD, "B-BAD": small.BAD, "O": small.OTHER}
    data = {"words": words, "tags": [[next(tag for tag in kinds if x in kinds[tag]) for x in row] for row in words]}
    ortclip.train(
        model, data, text="words", label="tags", lr=0.1, epochs=9, output=(tuned := model.with_name("t.onnx"))
    )
    assert ortclip.predict(tuned, data, text="words") == [{"label": tags} for tags in data["tags"]]
    assert ortclip.evaluate(tuned, data, text="words", label="tags").entity_f1 == 1


def test_several_labels(tmp_path):
    model, names = small.encoder(tmp_path), np.array(["film", "plot"])
    data = {"text": TEXTS, "topics": [[name for name in names.tolist() if name in text] for text in TEXTS]}
    ortclip.train(model, data, label="topics", lr=0.1, epochs=9, output=(tuned := model.with_name("t.onnx")))
    shares = scipy.special.expit(list(alone(tuned, TEXTS)))
    expected = [{"label": names[x > 0.5].tolist(), "score": pytest.approx(x[x > 0.5], abs=1e-5)} for x in shares]
    assert ortclip.predict(tuned, data, text="text") == expected and {len(x["label"]) for x in expected} == {0, 1, 2}
    f1 = sklearn.metrics.f1_score([np.isin(names, own) for own in data["topics"]], shares > 0.5, average="micro")
    assert ortclip.evaluate(tuned, data, label="topics").micro_f1 == pytest.approx(f1)


def test_recall_and_rank_correlation_are_of_the_embeddings(tmp_path):
    model = small.encoder(tmp_path)
    sides = {"a": small.GOOD + small.BAD + small.OTHER}
    sides |= {"b": [f"{a} so" for a in sides["a"]], "c": [f"{a} {'yes' if len(a) > 3 else a}" for a in sides["a"]]}
    a, b, c = (np.array([row["embedding"] for row in ortclip.predict(model, sides, text=side)]) for side in sides)
    np.testing.assert_allclose(b, [tokens.mean(0) for tokens in alone(model, sides["b"])], atol=1e-6)
    cosines = sklearn.metrics.pairwise.cosine_similarity(a, np.concatenate([b, c]))
    expected = np.mean(cosines.argmax(1) == np.arange(len(a)))
    assert 0 < ortclip.evaluate(model, sides, text=[*sides], batch_size=5).recall == pytest.approx(expected) != 1
    scores = normal(len(a)).tolist()
    result = ortclip.evaluate(model, sides | {"s": scores}, text=["a", "b"], label="s", loss="cosent", batch_size=5)
    assert result.spearman == pytest.approx(scipy.stats.spearmanr(cosines.diagonal(), scores)[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"])
def test_pooling_is_sentence_transformers(mode, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Pooling

    model, pooling = small.encoder(tmp_path), Pooling(16, mode)
    (tmp_path / "1_Pooling").mkdir()
    pooling.save(str(tmp_path / "1_Pooling"))
    for answer, tokens in zip(ortclip.predict(tmp_path, {"x": TEXTS}, text="x"), alone(model, TEXTS), strict=True):
        given = {"token_embeddings": torch.tensor(tokens[None]), "attention_mask": torch.ones(1, len(tokens))}
        np.testing.assert_allclose(answer["embedding"], pooling(given)["sentence_embedding"][0], atol=1e-6)


def test_a_model_of_an_old_opset_keeps_its_meaning():
    """Until opset 13, Softmax took all axes from its own onwards."""
    model, x = (
        parse("g (float[batch, 2, 3] x) => (float[batch, 2, 3] y) { y = Softmax<axis=1>(x) }", 11),
        normal(4, 2, 3),
    )
    np.testing.assert_allclose([row["value"] for row in ortclip.predict(model, {"x": x})], infer(model, x=x)["y"])


def test_evaluate_on_arrays_equals_a_trainer():
    expected = ortclip.Trainer(ortclip.transform(mlp())).evaluate(mlp_batch(50))
    assert ortclip.evaluate(mlp(), mlp_batch(50)).measures() == pytest.approx(expected.measures())


def test_a_failure_leaves_the_old_answers(tmp_path):
    model = parse("g (float[batch, 1] x) => (float[batch, 1] y) { y = Sqrt(x) }")
    (output := tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(ortclip.Error, match="NaN"):
        ortclip.predict(model, {"x": np.float32([[1], [-1]])}, output=output)
    assert output.read_text() == "old"


def test_names_stay_text_in_a_terminal(run):
    names = ["grün", "a\x1b[2J\u2028", "\x9b"]
    onnx.helper.set_model_props(model := mlp(), {"id2label": json.dumps(dict(enumerate(names)))})
    onnx.save(model, "named.onnx")
    np.savez("x.npz", x=normal(40, 6))
    lines = run("predict", "named.onnx", "--data", "x.npz")[1].splitlines()
    assert all(map(str.isprintable, lines)) and {json.loads(line)["label"] for line in lines} == set(names)
