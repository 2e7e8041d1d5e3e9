"""A small Llama as onnxruntime-genai's builder writes it, and a decoder as Optimum merges it."""

import numpy as np
import onnx
import torch
import torch.nn.functional as F

from tests.support import normal, parse

VOCABULARY, WIDTH, HEADS, GROUPS, SIZE = 11, 32, 2, 1, 16
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(8, 5))
ANGLES = np.float32(np.outer(np.arange(12), 1e4 ** (-np.arange(0, SIZE, 2) / SIZE)))
LAYER = "model.layers.0"
WEIGHTS = {
    "model.embed_tokens.weight": normal(VOCABULARY, WIDTH, seed=1),
    f"{LAYER}.attn.qkv_proj.MatMul.weight": normal(WIDTH, (HEADS + 2 * GROUPS) * SIZE, seed=2, scale=0.2),
    f"{LAYER}.attn.o_proj.MatMul.weight": normal(WIDTH, WIDTH, seed=3, scale=0.2),
    "model.norm.weight": 1 + normal(WIDTH, seed=4, scale=0.1),
    "lm_head.MatMul.weight": normal(WIDTH, VOCABULARY, seed=5, scale=0.2),
}


def built():
    cache = "float[batch_size, 1, past_sequence_length, kv_cache_dim]"
    model = parse(
        f"""llama (int64[batch_size, sequence_length] input_ids,
                int64[batch_size, total_sequence_length] attention_mask,
                {cache} "past_key_values.0.key", {cache} "past_key_values.0.value")
            => (float[batch_size, sequence_length, {VOCABULARY}] logits,
                float[?, 1, ?, ?] "present.0.key", float[?, 1, ?, ?] "present.0.value")
            <int64[1] second = {{1}}, int64 one = {{1}}> {{
            count = ReduceSum<keepdims=0>(attention_mask, second)  less = Sub(count, second)  last = Cast<to=6>(less)
            sizes = Shape(attention_mask)  length = Gather(sizes, one)  total = Cast<to=6>(length)
            x = Gather("model.embed_tokens.weight", input_ids)
            qkv = MatMul(x, "{LAYER}.attn.qkv_proj.MatMul.weight")
            mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={GROUPS}, do_rotary=1>
                (qkv, , , "past_key_values.0.key", "past_key_values.0.value", last, total, cos_cache, sin_cache)
            o = MatMul(mixed, "{LAYER}.attn.o_proj.MatMul.weight")
            h = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, o, "model.norm.weight")
            logits = MatMul(h, "lm_head.MatMul.weight") }}""",
        21,
        cos_cache=np.cos(ANGLES),
        sin_cache=np.sin(ANGLES),
        **WEIGHTS,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def in_pytorch(ids, table, qkv, o, norm, head):
    x = table[ids]
    q, k, v = (x @ qkv).unflatten(-1, (-1, SIZE)).transpose(1, 2).split([HEADS, GROUPS, GROUPS], 1)
    turn = torch.polar(torch.ones(()).double(), torch.tensor(ANGLES[: ids.shape[1]]).double())
    q, k = (torch.cat([(z := torch.complex(*t.chunk(2, -1)) * turn).real, z.imag], -1) for t in (q, k))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
    return F.rms_norm(x + mixed @ o, [WIDTH], norm, 1e-5) @ head


def prompt(ids):
    """The inputs of the first step of generating."""
    empty = np.zeros((len(ids), GROUPS, 0, SIZE), np.float32)
    cache = {f"past_key_values.0.{part}": empty for part in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **cache}


def merged(switch=True):
    """Its second branch needs no cache. Without the switch it has the first alone."""
    attend = """keys{0} = Transpose<perm=[0, 2, 1]>(all{0})  scores{0} = MatMul(h, keys{0})  p{0} = Softmax(scores{0})
        mixed{0} = MatMul(p{0}, all{0})  y{0} = MatMul(mixed{0}, out)"""
    cached = f'all = Concat<axis=1>("past_key_values.0.key", h)  {attend.format("")}'
    branches = f"""y, all = If(use_cache_branch) <
        then_branch = a () => (float[n,t,11] y1, float[n,?,4] all1) {{
            all1 = Concat<axis=1>("past_key_values.0.key", h)  {attend.format(1)} }},
        else_branch = b () => (float[n,t,11] y2, float[n,?,4] all2) {{ all2 = Identity(h)  {attend.format(2)} }}>"""
    return parse(
        f"""m (int64[n,t] input_ids, int64[n,t] position_ids, float[n,past,4] "past_key_values.0.key"
                {", bool[1] use_cache_branch" if switch else ""}) => (float[n,t,11] y, float[n,total,4] all) {{
            words = Gather(table, input_ids)  where = Gather(places, position_ids)  h = Add(words, where)
            {branches if switch else cached} }}""",
        table=normal(VOCABULARY, 4, seed=1),
        places=normal(8, 4, seed=2),
        out=normal(4, VOCABULARY, seed=3),
    )
