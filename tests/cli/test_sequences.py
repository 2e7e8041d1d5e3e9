"""Random sequences of commands in one folder lose no file, and each run trains with the settings that it prints."""

import contextlib
import io
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from safetensors.numpy import load_file, save_file

import ortclip
from ortclip.cli import main
from ortclip.format.signature import entries_of
from tests.support import mlp_batch, normal, parse

MODEL = parse("m (float[n, 6] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(6, 3))
OUTPUTS = st.sampled_from([None, None, None, "a.onnx", "a.onnx", "model.tuned.onnx", "hub.onnx", "model.onnx"])
SETTINGS = st.fixed_dictionaries(
    {}, optional={"lr": st.sampled_from([0.5, 0.25]), "max-norm": st.sampled_from([2.0, 0.5]), "accumulate": st.just(3)}
)


class Kill(BaseException):
    pass


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if not path.name.startswith(".")}


def flags(options):
    return [word for name, value in options.items() if value is not None for word in (f"--{name}", str(value))]


class Folder(RuleBasedStateMachine):
    """`results` has, for each checkpoint, the files that its run wrote and that nothing has replaced since."""

    @initialize(
        output=st.sampled_from([None, "a.onnx"]), options=SETTINGS, best=st.booleans(), kill=st.sampled_from([0, 6])
    )
    def start(self, output, options, best, kill):
        self.left, self.folder = os.getcwd(), tempfile.mkdtemp()
        os.chdir(self.folder)
        onnx.save(MODEL, "model.onnx")
        np.savez("data.npz", **mlp_batch(20))
        save_file({"pretrained": np.ones(3, np.float32)}, "hub.safetensors")
        save_file({"notes": np.ones(3, np.float32)}, "hub.checkpoint.safetensors")
        self.foreign, self.results = contents(), {}
        self.transform(None, {})
        self.run(output, True, options, best, kill)

    def teardown(self):
        os.chdir(self.left)
        shutil.rmtree(self.folder)

    def command(self, words, may_replace):
        """Returns the exit code, what was said, and the files that were written."""
        before, said = contents(), io.StringIO()
        with (
            mock.patch("sys.argv", ["ortclip", *words]),
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
            pytest.raises((SystemExit, Kill)) as stop,
        ):
            main()
        code, after = getattr(stop.value, "code", "killed"), contents()
        written = {name for name in before | after if before.get(name) != after.get(name)}
        assert code in (0, 2, "killed") and not (code == 2 and written), said.getvalue()
        assert written & before.keys() <= set(may_replace) - self.foreign.keys(), said.getvalue()
        for files in self.results.values():
            files -= written
        return code, said.getvalue(), written

    @rule(output=OUTPUTS, options=SETTINGS)
    def transform(self, output, options):
        step = output or "model.train.onnx"
        self.command(
            ["transform", "model.onnx", *flags({"output": output, **options})], [step, f"{step[:-5]}.safetensors"]
        )

    @rule(output=OUTPUTS, choice=st.integers(0, 3))
    def export(self, output, choice):
        checkpoint = [None, *self.results][choice % (1 + len(self.results))]
        self.command(["export", "model.train.onnx", *flags({"output": output, "checkpoint": checkpoint})], [output])

    @rule(output=OUTPUTS, plain=st.booleans(), options=SETTINGS, best=st.booleans(), kill=st.sampled_from([0, 0, 3, 6]))
    def train(self, output, plain, options, best, kill):
        self.run(output, plain, options, best, kill)

    @rule(choice=st.integers(0, 3), named=st.booleans(), plain=st.booleans(), options=SETTINGS, best=st.booleans())
    def resume(self, choice, named, plain, options, best):
        checkpoint = list(self.results)[choice % len(self.results)]
        output = checkpoint.replace(".checkpoint.safetensors", ".onnx")
        output = None if output == "model.tuned.onnx" and not named else output
        self.run(output, plain, options, best, 0, "--resume", epochs=entries_of(checkpoint)["position"]["epoch"] + 2)

    @rule(choice=st.integers(0, 3), output=OUTPUTS | st.just("b.onnx"), plain=st.booleans(), options=SETTINGS)
    def start_from_a_state(self, choice, output, plain, options):
        self.run(output, plain, options, False, 0, "--state", list(self.results)[choice % len(self.results)])

    def run(self, output, plain, options, best, kill, *more, epochs=2):
        model = output or "model.tuned.onnx"
        checkpoint, kept = (f"{model[:-5]}.checkpoint{part}.safetensors" for part in ("", ".best"))
        own = self.results.get(checkpoint, set())
        # To name a model is to give up the run that made it.
        may_replace = {output, *(own if "--resume" in more else {checkpoint, kept} if output in own else ())}
        options = options if plain else {name: x for name, x in options.items() if name == "lr"}
        words = f"train {'model' if plain else 'model.train'}.onnx --data data.npz --batch-size 4 --threads 1".split()
        words += flags({"output": output, "epochs": epochs, "checkpoint-every": 4, "validation": 0.2, **options})
        in_force, real_step = [], ortclip.Trainer.step

        def step(trainer, batch):
            in_force.append(trainer.state())
            if len(in_force) == kill:
                raise Kill
            return real_step(trainer, batch)

        with mock.patch.object(ortclip.Trainer, "step", step):
            code, said, written = self.command([*words, *more, *["--keep-best"] * best], may_replace)
        if checkpoint in written:
            self.results[checkpoint] = (
                (own if "--resume" in more else own & {kept}) | written | ({model} if not code else set())
            )
        for state in in_force:
            printed = re.search(r"Stages: .*clip at ([\d.]+), adamw \(lr ([\d.]+)", said).groups()
            for name, text in zip(("max-norm", "lr"), printed, strict=True):
                assert (
                    state[f"ortclip/{name.replace('-', '_')}"]
                    == np.float32(text)
                    == np.float32(options.get(name, text))
                )
            assert ("ortclip/window/position" in state) == ("accumulate 3" in said) >= ("accumulate" in options)
        if in_force and "--state" in more:
            assert (in_force[0]["w"] == load_file(more[1])["w"]).all() and not in_force[0].get(
                "ortclip/window/position"
            )
        if not code:
            state = load_file(kept if best else checkpoint)
            assert (onnx.numpy_helper.to_array(onnx.load(model).graph.initializer[0]) == state["w"]).all()
            assert not load_file(checkpoint).get("ortclip/window/position")


@pytest.mark.parametrize("sequences", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_sequences_of_commands(sequences):
    options = {"max_examples": sequences, "stateful_step_count": 12, "phases": [Phase.generate], "deadline": None}
    run_state_machine_as_test(
        Folder, settings=settings(derandomize=True, suppress_health_check=list(HealthCheck), **options)
    )
