"""Adapters as files of their own: ONNX Runtime's, and PEFT's in both directions."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch

import ortclip
from tests.frontends.decoders import IDS, LAYER, built, prompt
from tests.support import infer, mlp, normal, parse

LORA = ortclip.LoRA(["*.q_proj", "*.v_proj", "*.o_proj"], rank=2, alpha=6)
TOKENS = {"input_ids": IDS}


@pytest.fixture(scope="module")
def trainer():
    trainer = ortclip.Trainer(ortclip.transform(built(), lora=LORA, optimizer=ortclip.AdamW(lr=0.05)))
    for _ in range(3):
        trainer.step(TOKENS)
    return trainer


def test_the_runtime_loads_the_adapter_into_its_base(trainer, tmp_path):
    trainer.export_adapter(tmp_path / "tuned.onnx_adapter")
    session = onnxruntime.InferenceSession(tmp_path / "tuned.base.onnx")
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "tuned.onnx_adapter"))
    options.add_active_adapter(adapter)
    adapted, plain = (session.run(["logits"], prompt(IDS), given)[0] for given in (options, None))
    np.testing.assert_allclose(adapted, trainer.predict(TOKENS)["logits"], atol=1e-4)
    np.testing.assert_allclose(plain, infer(built(), **prompt(IDS))["logits"], atol=1e-5)


def test_a_run_continues_from_a_folder(trainer, tmp_path):
    trainer.export_adapter(tmp_path / "adapter")
    shapes = {
        k: x.shape for k, x in safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors").items()
    }
    assert shapes[f"base_model.model.{LAYER}.self_attn.v_proj.lora_B.weight"] == (16, 2)
    step = ortclip.transform(built(), lora=ortclip.LoRA(start=tmp_path / "adapter"))
    assert ortclip.Trainer(step).evaluate(TOKENS).loss == pytest.approx(trainer.evaluate(TOKENS).loss, rel=1e-6)
    with pytest.raises(ortclip.Error, match="is also an input"):
        step.export_adapter(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({"lora_alpha": float("nan")}, {}, "must be a positive number"),
        ({"use_dora": True}, {}, "no plain LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "no plain LoRA"),
        ({"r": "two"}, {}, "not PEFT's configuration"),
        ({}, {"base_model.model.score.weight": normal(2, 32)}, "also holds 'base_model.model.score.weight'"),
        ({}, {"lm_head.base_layer.weight": normal(9, 32)}, "also holds the weights of 'lm_head'"),
        ({}, {f"{LAYER}.self_attn.v_proj.base_layer.weight": normal(16, 32)}, "brings another weight"),
        ({}, {"lm_head.lora_A.weight": normal(2, 32)}, "no pair of matrices"),
        ({}, {"lm_head.lora_A.weight": normal(2, 32), "lm_head.lora_B.weight": normal(9, 2)}, "another model"),
        (
            {},
            {"tail.lora_A.weight": normal(2, 32), "tail.lora_B.weight": normal(9, 2)},
            "'tail', which is no one layer",
        ),
    ],
)
def test_a_start_that_would_mean_something_else_is_refused(trainer, tmp_path, config, tensors, complaint):
    trainer.export_adapter(tmp_path)
    settings, factors = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    safetensors.numpy.save_file(safetensors.numpy.load(factors.read_bytes()) | tensors, factors)
    with pytest.raises(ortclip.Error, match=complaint):
        ortclip.transform(built(), lora=ortclip.LoRA(start=tmp_path))


@pytest.mark.parametrize(
    ("options", "name", "complaint"),
    [
        ({}, "adapter", "has no adapters"),
        ({"lora": "w1", "train": "b2"}, "adapter", "would lack 'b2'"),
        ({"lora": "w1"}, "adapter.onnx", "names a file"),
        ({"lora": "w1"}, "mine.onnx_adapter", r"mine\.base\.onnx: exists already"),
    ],
)
def test_nothing_is_written_that_would_lose_something(tmp_path, options, name, complaint):
    (tmp_path / "mine.base.onnx").write_text("mine")
    with pytest.raises(ortclip.Error, match=complaint):
        ortclip.transform(mlp(), **options).export_adapter(tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_command_writes_the_adapter_in_place_of_the_model(run, tmp_path):
    ortclip.transform(mlp(), lora="w1").save(tmp_path / "mlp.train.onnx")
    before = set(tmp_path.iterdir())
    run("export", "mlp.train.onnx", "--adapter", "a.onnx_adapter")
    assert {file.name for file in set(tmp_path.iterdir()) - before} == {"a.onnx_adapter", "a.base.onnx"}


@pytest.mark.slow
def test_adapters_go_to_and_from_peft(tmp_path):
    import peft
    import transformers

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes)).eval()

    ids = torch.tensor(IDS)
    torch.onnx.export(llama(), (ids,), tmp_path / "llama.onnx", input_names=["input_ids"], output_names=["logits"])
    uneven = {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"v_proj": 5}, "use_rslora": True}
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj", "o_proj"], init_lora_weights=False, **uneven)
    (theirs := peft.get_peft_model(llama(), config)).save_pretrained(tmp_path / "theirs")
    step = ortclip.transform(tmp_path / "llama.onnx", loss="causal_lm", lora=ortclip.LoRA(start=tmp_path / "theirs"))
    trainer = ortclip.Trainer(step)
    np.testing.assert_allclose(trainer.predict(TOKENS)["logits"], theirs(ids).logits.detach(), atol=1e-5)
    trainer.step(TOKENS)
    trainer.export_adapter(tmp_path / "ours")
    ours = peft.PeftModel.from_pretrained(llama(), tmp_path / "ours")
    np.testing.assert_allclose(trainer.predict(TOKENS)["logits"], ours(ids).logits.detach(), atol=1e-5)


def test_a_copy_of_the_models_own_weight_is_accepted(tmp_path):
    """PEFT saves one for an adapted output layer, as [outputs, inputs]."""
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { y = Gemm<transB=1>(x, w) }", w=normal(3, 4))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "lm_head.weight"
    ortclip.transform(model, lora="*").export_adapter(tmp_path)
    factors, copy = tmp_path / "adapter_model.safetensors", normal(3, 4).astype(np.float16)
    tensors = safetensors.numpy.load(factors.read_bytes()) | {"base_model.model.lm_head.base_layer.weight": copy}
    safetensors.numpy.save_file(tensors, factors)
    assert len(ortclip.transform(model, lora=ortclip.LoRA(start=tmp_path)).parameters) == 2
