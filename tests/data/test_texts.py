"""Texts and chats become the tokens that transformers makes of them."""

import json

import numpy as np
import pytest
import transformers
from numpy.testing import assert_array_equal

import ortclip
from tests.data.small import (
    GOOD,
    TEMPLATE,
    WORDS,
    bigrams,
    byte_tokenizer,
    class_names,
    encoder,
    json_lines,
    model_for,
    read,
    reviews,
    watched,
)
from tests.support import infer

CHAT = [
    {"role": "system", "content": "the plot"},
    {"role": "user", "content": "so good"},
    {"role": "assistant", "content": " so good "},
    {"role": "user", "content": "dull"},
    {"role": "assistant", "content": "no"},
]


def their_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def words(ids):
    return " ".join(WORDS[index] for index in ids if index >= 0)


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
@pytest.mark.parametrize("limit", [None, 9, 10])
def test_texts_and_pairs_are_cut_and_padded_as_in_transformers(columns, limit, tmp_path):
    model = encoder(tmp_path)
    data = {name: [row["review"] for row in reviews(40, seed)] for seed, name in enumerate("ab")}
    batch, _, notes = read(model, data | {"label": [0, 1] * 20}, text=columns, max_length=limit)
    texts, tokenizer = [data[name] for name in columns], their_tokenizer(tmp_path)
    expected = tokenizer(*texts, padding=True, truncation=True, max_length=limit, return_token_type_ids=True)
    for name, array in expected.items():
        assert_array_equal(batch[name], array)
    assert f"{sum(len(ids) > (limit or 16) for ids in tokenizer(*texts).input_ids)} of 40 rows were cut short" in notes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("quotes.csv", "review,mood\n\"good, so\ngood\",yes\n'bad',no\n#dull,no\n"),
        ("semicolons.csv", "Review;Mood\ngood, so good;yes\n'bad';NO\n#dull;no\n"),
        ("bare quotes.tsv", 'review\tmood\ngood, so good\tyes\n"bad"\tno\n"dull\tno\n'),
    ],
)
def test_text_keeps_its_commas_and_quotes(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    batch = read(encoder(tmp_path), tmp_path / name, text="review", label="mood")[0]
    expected = ["good , so good", "[UNK] bad [UNK]", "[UNK] dull"]
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    assert [words(ids[mask][1:-1]) for ids, mask in rows] == expected
    assert batch["labels"].tolist() == [1, 0, 0]


def test_a_quote_that_is_not_closed_swallows_no_rows(tmp_path):
    (tmp_path / "t.csv").write_text('mood,review\nyes,good\nno,"bad\nyes,fine\nno,dull\n')
    with pytest.raises(ortclip.Error, match="quote"):
        read(encoder(tmp_path), tmp_path / "t.csv", text="review", label="mood")


def test_batches_hold_rows_of_like_length_and_each_row_once(tmp_path, monkeypatch):
    rows, seen, step = reviews(200), [], ortclip.Trainer.step
    monkeypatch.setattr(ortclip.Trainer, "step", lambda self, batch: seen.append(batch) or step(self, batch))
    options = {"text": "review", "label": "mood", "epochs": 1, "batch_size": 16, "output": tmp_path / "tuned.onnx"}
    ortclip.train(encoder(tmp_path), rows, **options)
    texts = [
        words(ids[mask > 0][1:-1]) for x in seen for ids, mask in zip(x["input_ids"], x["attention_mask"], strict=True)
    ]
    assert sorted(texts) == sorted(row["review"] for row in rows)
    assert sum(x["attention_mask"].sum() for x in seen) > 0.9 * sum(x["attention_mask"].size for x in seen)
    assert (lengths := [x["input_ids"].shape[1] for x in seen[:-1]]) != sorted(lengths)


def test_tokens_that_are_ready_lose_their_padding(tmp_path):
    data = {"input_ids": [[0, 0, 7, 8], [9, 6, 7]], "attention_mask": [[0, 0, 1, 1], [1, 1, 1]]}
    batch = read(bigrams(tmp_path), data)[0]
    assert batch["labels"].tolist() == [[7, 8, -100], [9, 6, 7]]


def test_a_language_model_learns_plain_text_up_to_its_end(tmp_path):
    batch, task, _ = read(bigrams(tmp_path), {"text": ["a good film", "dull"]})
    assert (task.loss, [words(row) for row in batch["labels"]]) == (
        "causal_lm",
        ["a good film <|end|>", "dull <|end|>"],
    )


MARKED = TEMPLATE.replace(
    "{{ m.content | trim }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|end|>{% endif %}",
)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_the_loss_is_on_the_tokens_that_transformers_marks_as_the_assistants(template, tmp_path):
    sharegpt = [
        {"from": {"user": "Human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in CHAT
    ]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n{json.dumps({'messages': sharegpt})}\n")
    batch = read(bigrams(tmp_path, template), tmp_path / "chats.jsonl")[0]
    expected = their_tokenizer(tmp_path).apply_chat_template(
        CHAT, chat_template=MARKED, return_assistant_tokens_mask=True
    )
    assert_array_equal(batch["input_ids"], [expected["input_ids"]] * 2)
    assert_array_equal(batch["labels"], [np.where(expected["assistant_masks"], expected["input_ids"], -100)] * 2)
    assert words(batch["labels"][0]) == "so good <|end|> no <|end|>"


def test_prompts_with_completions_and_a_template_that_treats_the_last_turn_apart(tmp_path):
    model = bigrams(tmp_path, TEMPLATE.replace("{{ m.content", "{% if loop.last %}plot {% endif %}{{ m.content"))
    assert words(read(model, [{"messages": CHAT}])[0]["labels"][0]) == "so good <|end|> no <|end|>"
    batch = read(model, {"prompt": ["good"], "completion": ["yes"]})[0]
    assert words(batch["input_ids"][0]) == "<|start|> user good <|end|> <|start|> assistant plot yes <|end|>"
    assert words(batch["labels"][0]) == "yes <|end|>"


@pytest.mark.parametrize(
    ("chat", "options", "message"),
    [
        (CHAT[:2], {}, "row 1 of the column 'messages' .* no turn of the assistant"),
        ([{"role": "asistant", "content": "no"}], {}, "The role 'asistant'"),
        ([{"role": "user"}], {}, 'needs a "role" and a "content"'),
        (CHAT, {"max_length": 5}, "no token to learn from within the first 5"),
    ],
)
def test_chats_that_teach_nothing_are_refused(chat, options, message, tmp_path):
    with pytest.raises(ortclip.Error, match=message):
        read(bigrams(tmp_path), [{"messages": chat}], **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10000000000 }}", "too much memory"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message, tmp_path, monkeypatch):
    monkeypatch.setattr("ortclip.data.templates._MOST_SECONDS", 0.1)
    with pytest.raises(ortclip.Error, match=message):
        read(bigrams(tmp_path, template), [{"messages": CHAT}])


def test_a_long_row_and_a_missing_tokenizer_are_refused(tmp_path):
    model, data = encoder(tmp_path), {"text": ["good", "bad " * 2**20], "label": [0, 1]}
    with pytest.raises(ortclip.Error, match=r"row 2 of the column 'text' .* 2 MiB at most"):
        read(model, data)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ortclip.Error, match=r"no tokenizer.json .* --tokenizer"):
        read(model, data | {"text": ["good", "bad"]})


def test_a_text_file_has_a_text_in_each_line(tmp_path):
    (tmp_path / "t.txt").write_text("good, so good\n\nbad\n")
    labels = read(bigrams(tmp_path), tmp_path / "t.txt")[0]["labels"]
    assert list(map(words, labels)) == ["good , so good <|end|>", "bad <|end|>"]
    (tmp_path / "t.txt").write_text("good, so good\n\nbad\n", "utf-8-sig")
    assert_array_equal(read(bigrams(tmp_path), tmp_path / "t.txt", encoding="utf-8")[0]["labels"], labels)
    (tmp_path / "t.csv").write_text("good film\nbad\n")
    with pytest.raises(ortclip.Error, match="needs --text"):
        read(bigrams(tmp_path), tmp_path / "t.csv")


def test_ready_tokens_keep_their_loss_mask_and_their_positions(tmp_path):
    data = {"input_ids": [[6, 7, 8, 9]], "completion_mask": [[0, 1, 0, 1]], "position_ids": [[0, 1, 0, 1]]}
    batch = read(bigrams(tmp_path), data)[0]
    assert (batch["labels"].tolist(), batch["position_ids"].tolist()) == ([[-100, 7, -100, 9]], [[0, 1, 0, 1]])


def test_what_ready_tokens_cannot_pass_on_is_named_or_refused(tmp_path):
    notes = read(model := bigrams(tmp_path), {"input_ids": [[6, 7, 8]], "position_ids": [[0, 1, 0]]})[2]
    assert "no input for the columns 'position_ids'" in notes
    with pytest.raises(ortclip.Error, match=r"row 1 of the column 'loss_weights' .* write 1 or 0"):
        read(model, {"input_ids": [[6, 7, 8]], "loss_weights": [[0, 1, 5]]})


def test_a_decoder_without_its_last_layer_does_not_learn_to_copy_its_tokens(tmp_path):
    model = model_for(byte_tokenizer(), tmp_path, decoder=False)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["BigramForCausalLM"]}))
    with pytest.raises(ortclip.Error, match="Labels are 0 to 7"):
        watched(model, json_lines(tmp_path / "t.jsonl", {"input_ids": [60, 70, 80]}))


def test_hidden_units_are_not_taken_for_the_classes_of_tokens(tmp_path):
    model = encoder(tmp_path)
    watched(model, {"input_ids": [[6, 7, 8], [9, 6]], "tags": [[0, 1, 2], [1, 0]]}, label="tags")
    ids = np.array([[6, 7, 8, 9]])
    logits = infer(model.with_name("tuned.onnx"), input_ids=ids, token_type_ids=0 * ids, attention_mask=0 * ids + 1)
    assert logits["logits"].shape == (1, 4, 3) and class_names(model.with_name("tuned.onnx")) == ["0", "1", "2"]


def test_no_code_beside_the_model_runs(tmp_path):
    model, ran = bigrams(tmp_path), tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    with pytest.raises(ortclip.Error, match="does not load"):
        read(model, {"text": ["good"]})
    assert not ran.exists()


@pytest.mark.parametrize("lowers", [False, True])
def test_sentence_transformers_may_lower_a_text_before_its_tokenizer_sees_it(tmp_path, lowers):
    model, path = encoder(tmp_path), tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": None}))
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": lowers}))
    rows = json_lines(tmp_path / "rows.jsonl", {"text": GOOD[0], "label": "a"}, {"text": GOOD[0].upper(), "label": "b"})
    small, capital = read(model, rows, text="text", label="label")[0]["input_ids"]
    assert np.array_equal(small, capital) == lowers


def test_triplets_and_scored_pairs_embed_each_text_alone(tmp_path):
    model = encoder(tmp_path)
    rows = {"anchor": ["good", "bad"], "positive": ["fine film", "dull"], "negative": ["awful", "great"]}
    run = watched(model, rows, text=list(rows))
    assert [WORDS[x] for x in run.batches[0]["input_ids"][:, :, 1].ravel()] == [
        "good",
        "fine",
        "awful",
        "bad",
        "dull",
        "great",
    ]
    assert "Loss: contrastive" in run.notes
    del rows["negative"]
    run = watched(model, {**rows, "score": [4.5, 1]}, text=["anchor", "positive"], label="score", loss="cosent")
    assert (run.batches[0]["input_ids"].shape, run.batches[0]["labels"].tolist()) == ((2, 2, 4), [4.5, 1])


def test_a_doubtful_column_is_not_guessed_at(tmp_path):
    model, rows = encoder(tmp_path), {"a": ["good", "bad"], "b": ["fine", "dull"]}
    assert read(model, rows, text=["a", "b"])[1].loss == "contrastive"
    with pytest.raises(ortclip.Error, match="needs --label, or for pairs that match --loss contrastive"):
        read(model, rows | {"gold": [0, 1]}, text=["a", "b"])
    with pytest.raises(ortclip.Error, match="needs --text"):
        read(model, {"review": rows["a"], "tokens": [1, 1], "label": [0, 1]})
