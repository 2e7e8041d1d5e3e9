"""Writes encoder-decoder models in the layout of Optimum, which itself needs an older transformers."""

import torch
import transformers as hf
from onnx import TensorProto, helper, save

from tests.models.exporters import export

ALL_DECODERS = ("decoder_model", "decoder_with_past_model", "decoder_model_merged")
WORDS = 40


def tiny_t5(words=WORDS, width=16, **settings):
    torch.manual_seed(0)
    sizes = {"d_model": width, "d_kv": width // 2, "d_ff": 2 * width, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=words, decoder_start_token_id=0, dropout_rate=0.0, **sizes, **settings)
    return hf.T5ForConditionalGeneration(config).eval()


def tiny_whisper(words=WORDS, width=16, bins=4, frames=12, **settings):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 2 * width}
    settings = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0, **settings}
    settings |= {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.WhisperConfig(
        vocab_size=words, num_mel_bins=bins, d_model=width, max_source_positions=frames // 2, **settings
    )
    return hf.WhisperForConditionalGeneration(config).eval()


class Encoder(torch.nn.Module):
    """It has the module's own children, so that weights and nodes get the names that Optimum gives them."""

    def __init__(self, module, names):
        super().__init__()
        self._modules.update(module._modules)
        self.whole, self.names = [module], list(names)

    def forward(self, *tensors):
        return self.whole[0].forward(**dict(zip(self.names, tensors, strict=True)))[0]


class Decoder(Encoder):
    def forward(self, *tensors):
        given = dict(zip(self.names, tensors, strict=True))
        past = [x for name, x in given.items() if name.startswith("past")]
        cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
        halves = cache.self_attention_cache, cache.cross_attention_cache
        for index in range(0, len(past), 2):
            halves[index // 2 % 2].update(past[index], past[index + 1], index // 4)
            cache.is_updated[index // 4] = True
        # With a cache, only the length of the encoder's states is read.
        states = past[2].transpose(1, 2).flatten(2) if past else given["encoder_hidden_states"]
        logits = self.whole[0].forward(
            decoder_input_ids=given["input_ids"],
            encoder_outputs=(states,),
            attention_mask=given.get("encoder_attention_mask"),
            past_key_values=cache,
            use_cache=True,
        )[0]
        layers = zip(*(half.layers for half in halves[: 1 if past else 2]), strict=True)
        return logits, *(x for pair in layers for layer in pair for x in (layer.keys, layer.values))


def write_seq2seq(model, folder, decoders=ALL_DECODERS, under=""):
    """The ONNX files, with config.json and generation_config.json. `under` may be onnx."""
    model.set_attn_implementation("eager")
    config, tokens = model.config, torch.ones(2, 5, dtype=torch.long)
    if model.main_input_name == "input_features":
        source = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        source = {"input_ids": tokens, "attention_mask": tokens}
    mask = {"encoder_attention_mask": tokens} if "attention_mask" in source else {}
    first = {**mask, "input_ids": tokens[:, :3], "encoder_hidden_states": model.get_encoder()(**source)[0].detach()}
    with torch.no_grad():
        _, *cache = Decoder(model, first)(*first.values())
    layers = range(len(cache) // 4)
    kept = [f"{layer}.{half}.{x}" for layer in layers for half in ("decoder", "encoder") for x in ("key", "value")]
    later = {
        **mask,
        "input_ids": tokens[:, :1],
        **{f"past_key_values.{x}": y for x, y in zip(kept, cache, strict=True)},
    }
    presents = [f"present.{name}" for name in kept]
    files = {
        "encoder_model": _exported(Encoder(model.get_encoder(), source), source, ["last_hidden_state"], "encoder"),
        "decoder_model": _exported(Decoder(model, first), first, ["logits", *presents]),
        "decoder_with_past_model": _exported(
            Decoder(model, later), later, ["logits", *(name for name in presents if ".decoder." in name)]
        ),
    }
    files["decoder_model_merged"] = _merged(files["decoder_model"], files["decoder_with_past_model"])
    (folder / under).mkdir(parents=True, exist_ok=True)
    for name in ("encoder_model", *decoders):
        save(files[name], folder / under / f"{name}.onnx")
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    return folder


def _exported(module, example, outputs, own="decoder"):
    def axes(name):
        length = f"{'encoder' if 'encoder' in name else own}_sequence_length"
        if name.startswith(("past", "present")):
            return {0: "batch_size", 2: f"{name.partition('.')[0]}_{length}"}
        return {0: "batch_size"} if name == "input_features" else {0: "batch_size", 1: length}

    dynamic = {name: axes(name) for name in (*example, *outputs)}
    return export(module.eval(), example, "torchscript", output_names=outputs, dynamic_axes=dynamic, opset_version=18)


def _merged(plain, cached):
    """Equal weights of the two become one, under a new name. The cached branch gives no keys of the encoder."""
    weights, branches = {}, {}
    for branch, graph in (("else_branch", plain.graph), ("then_branch", cached.graph)):
        graph, names = type(graph).FromString(graph.SerializeToString()), {}
        for weight in graph.initializer:
            names[weight.name] = weights.setdefault((str(weight.dims), weight.raw_data), weight).name
        nodes, results = list(graph.node), {value.name for value in graph.output}
        for node in nodes:
            node.input[:] = [f"{names[name]}_merged_0" if name in names else name for name in node.input]
        empty = helper.make_tensor("empty", TensorProto.FLOAT, [0, 1, 1, 1], [])
        nodes += [
            helper.make_node("Constant", [], [x.name], value=empty) for x in plain.graph.output if x.name not in results
        ]
        outputs = [helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None) for value in plain.graph.output]
        branches[branch] = helper.make_graph(nodes, branch, [], outputs)
    for weight in weights.values():
        weight.name += "_merged_0"
    inputs = {value.name: value for value in (*cached.graph.input, *plain.graph.input)}
    switch = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    choice = helper.make_node("If", [switch.name], [value.name for value in plain.graph.output], "merged", **branches)
    graph = helper.make_graph([choice], "merged", [*inputs.values(), switch], plain.graph.output, weights.values())
    return helper.make_model(graph, opset_imports=plain.opset_import, ir_version=8, producer_name="optimum-onnx")
