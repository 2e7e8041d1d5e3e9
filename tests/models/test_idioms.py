"""Modules made of ordinary layers and idioms train as in PyTorch, or the user is told. tools/survey.py runs more."""

import pytest

from tests.models.exporters import EXPORTERS
from tests.models.idioms import drawn
from tests.models.verdicts import exported, verdict

slow = pytest.mark.slow


def cases(expected, exporter, *recipes, marks=slow):
    return [
        pytest.param(tuple(recipe.split()), exporter, expected, marks=marks, id=f"{exporter}-{recipe}")
        for recipe in recipes
    ]


@pytest.mark.parametrize(
    ("recipe", "exporter", "expected"),
    [
        *cases("exact", "dynamo", "padded detach-self straight-through masked detached-weight pruned", marks=()),
        *cases("exact", "torchscript", "padded log-std PReLU", marks=()),
        *cases("warned", "torchscript", "rows pruned", "sequences pruned", "rows snake", "rows equalized", marks=()),
        *cases("traceless", "torchscript", "rows detach", marks=()),
        *cases("exact", "dynamo", "rows detach detach-scale reversal triangular chunks log-std"),
        *cases("exact", "dynamo", "sequences cross-attention learned-start", "images conv-pruned channel-slopes"),
        *cases("exact", "dynamo-unoptimized", "padded detach-clone codebook snake cosine scaled mixture"),
        *cases("warned", "dynamo", "rows snake", "rows mixture", "rows unit-scalar", "rows no-grad"),
        *cases("warned", "dynamo", "sequences equalized", "sequences instance-statistics", "rows running-mean"),
    ],
)
def test_an_idiom(recipe, exporter, expected):
    found, notes = verdict(recipe, exporter, exported(recipe, exporter))
    assert found == expected, notes
    assert expected != "exact" or not any(note.startswith("Warning") for note in notes)


@slow
def test_a_detached_value_that_was_merged_with_its_twin_is_named():
    """The difference is too small to show in the outputs."""
    _, notes = verdict(("rows", "codebook"), "dynamo", exported(("rows", "codebook"), "dynamo"))
    assert any("which values around 'node_sub_8' were detached" in note for note in notes)


@slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_module(seed):
    models = {exporter: model for exporter in EXPORTERS if (model := exported(drawn(seed), exporter)) is not None}
    verdicts = {exporter: verdict(drawn(seed), exporter, model)[0] for exporter, model in models.items()}
    assert verdicts and "silently different" not in verdicts.values(), drawn(seed)
