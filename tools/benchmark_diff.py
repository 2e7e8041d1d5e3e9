"""Times `ortclip diff` as a user runs it, in a process of its own: python tools/benchmark_diff.py

The MiniLM has the published architecture and random weights, so nothing is downloaded. It needs torch and transformers.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_minilm(folder):
    import torch
    import transformers

    import ortclip

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
            self.model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    names, example = ["input_ids", "attention_mask"], torch.ones(2, 16, dtype=torch.int64)
    torch.onnx.export(
        Classifier().eval(),
        (example, example.clone()),
        folder / "a.onnx",
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,
    )
    ortclip.transform(folder / "a.onnx", precision="fp16").save(folder / "b.onnx")


def save(nodes, weights, last, path):
    from onnx import TensorProto, helper

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", last)]
    graph = helper.make_graph(nodes, "benchmark", *ends, weights)
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]).SerializeToString())


def write_many_nodes(folder, blocks=10_000):
    """Residual blocks of five nodes with equal weights. The second model has other names, and 20 more nodes."""
    import numpy as np
    from onnx import helper, numpy_helper

    for side, edited in (("a", ()), ("b", set(random.Random(0).sample(range(blocks), 20)))):
        nodes, weights, x = [], [], "x"

        def add(operator, *inputs, nodes=nodes, side=side):
            nodes.append(helper.make_node(operator, inputs, [f"{side}{len(nodes)}"]))
            return nodes[-1].output[0]

        for block in range(blocks):
            weights.append(numpy_helper.from_array(np.ones((4, 4), np.float32), f"{side}w{block}"))
            h = add("MatMul", x, weights[-1].name)
            h = add("Neg", h) if block in edited else h
            x = add("Add", x, add("Mul", add("Relu", h), add("Sigmoid", h)))
        save(nodes, weights, x, folder / f"{side}.onnx")


def write_large_weights(folder, count=64, side=4096):
    """4.3 GB of external weights on each side, as sparse files. Every tensor differs in one element."""
    import numpy as np
    from onnx import TensorProto, helper

    size = 4 * side * side
    for name, number in (("a", 1), ("b", 2)):
        weights = [TensorProto(name=f"w{i}", data_type=1, dims=[side, side], data_location=1) for i in range(count)]
        with open(folder / f"{name}.data", "wb") as file:
            for i, weight in enumerate(weights):
                weight.external_data.add(key="location", value=f"{name}.data")
                weight.external_data.add(key="offset", value=str(size * i))
                file.seek(size * (i + 1) - 4)
                file.write(np.float32(number).tobytes())
        nodes = [helper.make_node("MatMul", [f"h{i}" if i else "x", f"w{i}"], [f"h{i + 1}"]) for i in range(count)]
        save(nodes, weights, f"h{count}", folder / f"{name}.onnx")


# Each with its target in seconds, and words that the right answer has.
CASES = {
    "minilm": ("MiniLM against its float16 step", write_minilm, 5, "computed in float16"),
    "nodes": ("50,000 nodes, renamed, 20 inserted", write_many_nodes, 30, "\n20 nodes added.\n"),
    "weights": ("4.3 GB of weights on each side", write_large_weights, None, "\n64 weights changed.\n"),
}


def measure(folder, expected):
    """Seconds, and the peak of resident memory in bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "ortclip", "diff", "a.onnx", "b.onnx"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    if expected not in output:
        sys.exit(f"The diff is wrong:\n{output}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="Default: all.")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print("| Comparison | Median time | Target | Peak memory |\n| --- | --- | --- | --- |")
    for title, write, target, expected in map(CASES.get, arguments.case or CASES):
        with tempfile.TemporaryDirectory() as folder:
            # Elsewhere, because a child's peak memory starts at its parent's.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write, [Path(folder)])
            seconds, peaks = zip(*(measure(folder, expected) for _ in range(arguments.runs)), strict=True)
        limit = f"{target} s" if target else ""
        print(f"| {title} | {statistics.median(seconds):.1f} s | {limit} | {max(peaks) / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
