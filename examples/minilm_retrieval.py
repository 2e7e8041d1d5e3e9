"""Fine-tunes the unmodified ONNX export of all-MiniLM-L6-v2 with a loss written in onnxscript.

The task is a firm's private jargon, which no pretrained model can know: staff ask about "Falcon", and the
tickets say "the payroll system". Held-out pairs use new wordings and new combinations of system and fault.
Needs: pip install huggingface_hub tokenizers
"""

import itertools
import sys
import tempfile

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxscript import opset18 as op
from onnxscript import script
from tokenizers import Tokenizer

import ortclip

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SYSTEMS = {
    "Falcon": "payroll system",
    "Juniper": "mail server",
    "Marble": "customer database",
    "Otter": "build pipeline",
    "Saffron": "video service",
    "Tundra": "backup storage",
    "Violet": "online shop",
    "Walnut": "office printer",
}
FAULTS = {
    "is slow": "takes too long to respond",
    "is down": "cannot be reached",
    "rejects my password": "has a login failure",
    "lost my files": "has missing data",
    "costs too much": "is over budget",
    "needs an update": "runs an old version",
}
TRAINING_WORDINGS = [("{} {}", "The {} {}."), ("Help, {} {}!", "Ticket: the {} {}."), ("I think {} {}", "Our {} {}.")]
HELD_OUT_WORDING = ("Since this morning {} {}, any news?", "Users report that the {} {}.")


@script()
def contrastive(last_hidden_state, attention_mask, temperature: float = 0.05):
    """Rows are queries and then their documents. Each query must pick its own document from the batch."""
    mask = op.Unsqueeze(op.CastLike(attention_mask, last_hidden_state), [2])
    pooled = op.ReduceSum(last_hidden_state * mask, [1], keepdims=0) / op.ReduceSum(mask, [1], keepdims=0)
    queries, documents = op.Split(pooled / op.ReduceL2(pooled, [1]), num_outputs=2)
    log_p = op.LogSoftmax(op.MatMul(queries, op.Transpose(documents)) / temperature)
    return -op.ReduceMean(op.ReduceSum(log_p * op.EyeLike(log_p), [1]), keepdims=0)


def encoded(tokenizer, topics, wording):
    queries = [wording[0].format(system, fault) for system, fault in topics]
    documents = [wording[1].format(SYSTEMS[system], FAULTS[fault]) for system, fault in topics]
    rows = tokenizer.encode_batch(queries + documents)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def recall_at_1(model, batch, asked):
    """How often the first `asked` queries rank their own document first, among all documents."""
    (hidden,) = onnxruntime.InferenceSession(model).run(["last_hidden_state"], batch)
    pooled = (hidden * batch["attention_mask"][..., None]).sum(1)
    queries, documents = np.split(pooled / np.linalg.norm(pooled, axis=1, keepdims=True), 2)
    return float(((queries @ documents.T).argmax(1) == np.arange(len(queries)))[:asked].mean())


def main(steps=40):
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    random = np.random.default_rng(0)
    topics = random.permutation(list(itertools.product(SYSTEMS, FAULTS)))
    held_out, training = 16, topics[16:]

    trainer = ortclip.Trainer(ortclip.transform(model, loss=contrastive, optimizer=ortclip.AdamW(lr=1e-4)))
    for step in range(steps):
        batch = encoded(tokenizer, random.permutation(training)[:16], TRAINING_WORDINGS[step % 3])
        print(f"step {step}: loss {trainer.step(batch).loss:.3f}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        trainer.export(f"{folder}/tuned.onnx")
        test = encoded(tokenizer, topics, HELD_OUT_WORDING)
        return recall_at_1(model, test, held_out), recall_at_1(f"{folder}/tuned.onnx", test, held_out)


if __name__ == "__main__":
    print("Held-out recall@1: {:.0%} before, {:.0%} after".format(*main()))
