import copy

import pytest
import torch
import transformers

import ortclip
from ortclip.torch import AdamW, ORTModule, transform
from tests.torch import architectures
from tests.torch.twins import node_names

pytestmark = pytest.mark.slow


def bert(dropout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes, **dropouts))


def sentences(count, length, seed):
    """The label is the first token's parity, and every other sentence is padded."""
    ids = torch.randint(1, 7, (count, length), generator=torch.Generator().manual_seed(seed))
    ids[::2, -2:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids[:, 0] % 2}


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_bert_follows_pytorch_for_50_steps(dropout):
    plain = bert(dropout)
    plain.config.problem_type = "single_label_classification"  # or the first call would set it, and so export twice
    ours = ORTModule(copy.deepcopy(plain), fallback=False)
    optimizer, reference = AdamW(ours.parameters(), max_norm=1.0), torch.optim.AdamW(plain.parameters())
    losses = []
    for step in range(50):
        batch = sentences(6 + step % 3, 8 + step % 5, step)
        torch.manual_seed(step)
        result = ours(**batch)
        optimizer.backward(result.loss)
        optimizer.step()
        optimizer.zero_grad()
        torch.manual_seed(step)
        expected = plain(**batch)
        expected.loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        reference.step()
        reference.zero_grad()
        losses.append((result.loss.item(), expected.loss.item()))
    assert type(result) is type(expected) and list(result) == list(expected)
    assert ours._engine.notes.graphs == 2
    loss_gap = max(abs(a - b) for a, b in losses)
    weight_gap = max((a - b).abs().max().item() for a, b in zip(ours.parameters(), plain.parameters(), strict=True))
    print(f"loss {losses[0][0]:.3f} to {losses[-1][0]:.3f}; gaps: loss {loss_gap:.1e}, weights {weight_gap:.1e}")
    assert loss_gap < 1e-4
    assert weight_gap < 1e-4


def test_the_trainer_saves_a_model_with_tied_weights(tmp_path):
    model = transformers.BertForMaskedLM(bert(0.0).config)
    transformers.Trainer(ORTModule(model), transformers.TrainingArguments(tmp_path, use_cpu=True)).save_model()
    torch.testing.assert_close(transformers.BertForMaskedLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_bert_trains_under_the_trainer_of_transformers(tmp_path):
    batch = sentences(60, 8, 0)
    data = [{name: column[row] for name, column in batch.items()} | {"unread": 0} for row in range(60)]
    results = []
    for wrap, optimizer in ((ORTModule, AdamW), (lambda module: module, torch.optim.AdamW)):
        model = wrap(bert(0.1))
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=8, max_steps=40, save_steps=40, use_cpu=True, disable_tqdm=True
        )
        optimizers = (optimizer(model.parameters(), lr=3e-3), None)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, optimizers=optimizers)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
        assert (tmp_path / "checkpoint-40" / "model.safetensors").exists()
    print(results)
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert results[0][1] < 0.69


def test_a_step_of_bert_takes_other_sizes():
    model, example = bert(0.0), sentences(3, 6, 0)
    del example["labels"]
    trainer = ortclip.Trainer(transform(model, example, loss="cross_entropy"))
    for batch in (sentences(1, 9, 1), sentences(7, 7, 2)):
        loss = trainer.evaluate({name: x.numpy() for name, x in batch.items()}).loss
        assert loss == pytest.approx(model(**batch).loss.item(), abs=1e-5)


def test_a_decoder_returns_its_cache_and_hidden_states():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    plain, batch = transformers.LlamaForCausalLM(config), sentences(3, 6, 0)
    found = []
    for model in (ORTModule(copy.deepcopy(plain), fallback=False), plain):
        for _ in range(2):  # the first call installs hooks
            result = model(**batch | {"labels": batch["input_ids"]}, output_hidden_states=True)
        result.loss.backward()
        assert ("ORTFunctionBackward" in node_names([result.loss])) == (model is not plain)
        keys = result.past_key_values.layers[0].keys
        found.append((result.logits, result.hidden_states, keys, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("name", "variant"), [("qwen2", "lora"), ("gpt2", "bf16"), ("whisper", "plain"), ("yolos", "plain")]
)
def test_an_architecture_follows_pytorch_in_one_graph(name, variant):
    """`python -m tests.torch.architectures` runs them all."""
    assert architectures.follow(name, variant) == (2, [])


def test_the_ties_of_a_mixture_of_experts_are_no_disagreement():
    plain, batch = architectures.build("mixtral", "plain"), architectures.tokens(4, 12)
    with pytest.warns(UserWarning, match="grouped_mm") as told:
        loss = ORTModule(copy.deepcopy(plain))(**batch).loss
    torch.testing.assert_close(loss, plain(**batch).loss)
    assert not [warning for warning in told if "is off by" in str(warning.message)]


def test_the_trainer_in_bfloat16_gets_one_graph(tmp_path):
    data, losses = [{"input_ids": ids, "labels": ids} for ids in architectures.tokens(8, 6)["input_ids"]], []
    for wrap in (lambda model: ORTModule(model, fallback=False), lambda model: model):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, bf16=True, use_cpu=True, save_strategy="no")
        trainer = transformers.Trainer(wrap(architectures.build("qwen2", "plain")), arguments, train_dataset=data)
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
