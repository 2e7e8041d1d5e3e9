"""Chats teach what they say, and nothing else."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import ortclip
from tests.data.small import TURNS, byte_tokenizer, json_lines, model_for, read


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


CHAT = [user("Tide at noon?"), assistant("High.")]
TOOL_USE = [user("Go."), call("tide", {"port": "Brest"}), {"role": "tool", "content": "7 m"}, assistant("High.")]


def taught(data, folder, tokenizer=None, **options):
    """For each row the text that the model reads and the text that it learns, and the notes."""
    tokenizer = tokenizer or byte_tokenizer()
    batch, _, notes = read(model_for(tokenizer, folder), data, **options)
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    return [(tokenizer.decode(ids[mask]), tokenizer.decode(x[x >= 0])) for ids, mask, x in rows], notes


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_chat_has_one_bos_and_one_eos_also_if_it_is_rendered_already(ending, tmp_path):
    tokenizer = byte_tokenizer(TURNS + "{{ %r }}" % ending)  # noqa: UP031
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert taught([{"messages": CHAT}], tmp_path, tokenizer)[0] == [(text, "High.</s>")]
    assert taught({"text": [text]}, tmp_path, tokenizer)[0] == [(text, text)]


@pytest.mark.parametrize("end", ["special", "plain", "added"])
def test_the_end_of_each_turn_is_learnt_whatever_its_kind(end, tmp_path):
    tokenizer = byte_tokenizer(TURNS.replace("{{ eos_token }}", "<|over|>\n"))
    if end != "plain":
        tokenizer.add_tokens([tokenizers.AddedToken("<|over|>", special=end == "special", normalized=False)])
    assert taught([{"messages": CHAT * 2}], tmp_path, tokenizer)[0][0][1] == "High.<|over|>" * 2


def test_a_template_without_an_end_teaches_the_next_mark_and_at_last_the_eos(tmp_path):
    tokenizer = byte_tokenizer(TURNS.replace("{{ eos_token }}", ""))
    assert taught([{"messages": CHAT * 2}], tmp_path, tokenizer)[0][0][1] == "High.<|turn|>High.</s>"


def test_what_closes_only_the_whole_chat_does_not_reach_into_the_next_turn(tmp_path):
    tokenizer = byte_tokenizer(TURNS.replace("{{ eos_token }}", "<|end|>\n") + "{{ eos_token }}")
    assert taught([{"messages": CHAT * 2}], tmp_path, tokenizer)[0][0][1] == "High.<|end|>High.<|end|>\n</s>"


def test_an_answer_inside_a_prompt_is_not_learnt(tmp_path):
    row = {"prompt": [*CHAT, user("And later?")], "completion": [assistant("Low.")]}
    assert taught([row], tmp_path)[0][0][1] == "Low.</s>"


def test_the_run_shows_its_first_row_with_what_is_learnt(tmp_path):
    shown = r"'<s><|turn|>user\nTide at noon?</s><|turn|>assistant\n⟦High.</s>⟧'"
    assert shown in taught([{"messages": CHAT}], tmp_path)[1]


# As in gpt-oss's template, a result is named after the call before it.
NAMED_RESULTS = TURNS.replace(
    "{{ m.content }}",
    "{% if m.role == 'tool' %}{{ loop.previtem.tool_calls[0].function.name }}={% endif %}{{ m.content }}",
)


@pytest.mark.parametrize("template", [TURNS, NAMED_RESULTS], ids=["plain", "named results"])
def test_a_tool_call_is_learnt_and_its_result_is_not(template, tmp_path):
    [(text, learnt)], _ = taught([{"messages": TOOL_USE}], tmp_path, tokenizer := byte_tokenizer(template))
    assert text == tokenizer.apply_chat_template(TOOL_USE, tokenize=False)
    assert learnt == 'tide{"port": "Brest"}</s>High.</s>'


def test_the_model_learns_to_open_its_reasoning(tmp_path):
    """As Qwen3's template does, this one writes an empty block where there is none."""
    block = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    template = TURNS.replace("{{ m.content }}", block) + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    rows = [{"messages": [user("Tide?"), assistant("High.", reasoning_content="Full moon.")]}]
    assert taught(rows, tmp_path, byte_tokenizer(template))[0][0][1] == "<think>Full moon.</think>High.</s>"


def test_each_call_keeps_its_own_arguments(tmp_path):
    given = [{"port": "Brest", "days": 1}, {"depth": 2.5}]
    expected = [f"f{json.dumps(arguments)}</s>" for arguments in given]
    rows = [{"messages": [user("Go."), call("f", arguments)]} for arguments in given]
    as_strings = [{"messages": [user("Go."), call("f", json.dumps(arguments))]} for arguments in given]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    for data in (rows, as_strings, json_lines(tmp_path / "t.jsonl", *rows), tmp_path / "t.parquet"):
        assert [learnt for _, learnt in taught(data, tmp_path)[0]] == expected


@pytest.mark.parametrize("key", ["weight", "train", "loss_mask"])
def test_a_turn_of_weight_0_is_not_learnt(key, tmp_path):
    chat = [user("2+2?"), assistant("Five.", **{key: 0}), user("Again."), assistant("Four.", **{key: 1})]
    assert taught([{"messages": chat}], tmp_path)[0][0][1] == "Four.</s>"


def test_a_column_of_system_prompts_that_only_later_rows_have(tmp_path):
    turns = [{"from": "human", "value": "Tide?", "sent": "noon"}, {"from": "gpt", "value": "Haute."}]
    (plain, french), notes = taught([{"conversations": turns}, {"conversations": turns, "system": "French."}], tmp_path)
    assert french[0] == plain[0].replace("<s>", "<s><|turn|>system\nFrench.</s>")
    assert "does not read the keys 'sent'" in notes


def test_a_system_prompt_that_is_in_its_column_and_in_the_chat_is_read_once(tmp_path):
    chat = [{"role": "system", "content": "French."}, *CHAT]
    [(text, _)], _ = taught([{"system": "French.", "messages": chat}], tmp_path)
    assert text == byte_tokenizer().apply_chat_template(chat, tokenize=False)


def test_numbers_among_texts_are_learnt_as_they_are_written(tmp_path):
    rows = [{"prompt": "How much?", "completion": x} for x in (3.14, "Plenty.", 3.142, 7)]
    for data in (rows, json_lines(tmp_path / "t.jsonl", *rows)):
        assert [learnt for _, learnt in taught(data, tmp_path)[0]] == ["3.14</s>", "Plenty.</s>", "3.142</s>", "7</s>"]
    with pytest.raises(ortclip.Error, match="row 3 of the column 'text' is empty"):
        taught({"text": ["Plenty.", 7, float("nan")]}, tmp_path, text="text")


def test_a_prompt_may_begin_with_a_bracket(tmp_path):
    data = json_lines(tmp_path / "t.jsonl", {"prompt": "[INST] Sum up the content", "completion": "[1, 2]"})
    [(text, learnt)], _ = taught(data, tmp_path)
    assert "user\n[INST] Sum up the content</s>" in text and learnt == "[1, 2]</s>"


ONLY_CONTENT = "{% for m in messages %}<|turn|>{{ m.content }}</s>{% endfor %}"
NO_THOUGHTS = ONLY_CONTENT.replace("m.content", "m.content.split('</think>')[-1]")
NO_SYSTEM = ONLY_CONTENT.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (ONLY_CONTENT, {"messages": [user("tide Brest"), call("tide", {"port": "Brest"})]}, "'tool_calls' of turn 2"),
        (NO_THOUGHTS, {"messages": [user("a"), assistant("<think>hm</think>b")]}, "'content' of turn 2"),
        (NO_SYSTEM, {"messages": [{"role": "system", "content": "High."}, *CHAT]}, "'content' of turn 1"),
        (TURNS, {"messages": [user("a"), assistant("b", reasoning_content="hm")]}, "'reasoning_content' of turn 2"),
        (TURNS, {"messages": CHAT, "tools": [{"name": "tide"}]}, "leaves the tools out"),
        (TURNS, {"messages": [user("a"), assistant("b", weight=0.5)]}, '"weight", of 1 or 0'),
        (TURNS, {"messages": CHAT, "label": False}, "column 'label', which this run's loss cannot use"),
        (TURNS, {"conversation": CHAT}, "That is a chat. Name its column with --messages"),
        (TURNS, {"chat": json.dumps(CHAT)}, "That is a chat"),
        (TURNS, {"text": {"body": "a"}}, "That is a list or an object"),
    ],
)
def test_what_would_be_dropped_or_mislearnt_is_refused(template, row, message, tmp_path):
    with pytest.raises(ortclip.Error, match=message):
        taught(json_lines(tmp_path / "t.jsonl", row), tmp_path, byte_tokenizer(template))


def test_the_date_is_fixed(tmp_path):
    tokenizer = byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + TURNS)
    assert taught([{"messages": CHAT}], tmp_path, tokenizer)[0][0][0].startswith("01 Jan 2025")
