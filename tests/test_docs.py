"""The manual's examples run, its links and paths lead somewhere, and it lists every option."""

import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ortclip.transforms.settings import OPTION_NAMES
from tests.support import ROOT, Stages, normal

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = {
    f"{file.stem} {name}": text
    for file in sorted(ROOT.glob("tests/released_examples/*.txt"))
    for name, text in (part.split("\n", 1) for part in file.read_text().split("\n## ")[1:])
}


def blocks(page, language):
    """`page` is a path or its text. A block is left out if `<!-- not run: reason -->` comes before it."""
    text = page if isinstance(page, str) else page.read_text()
    found = re.findall(rf"(<!-- not run: .*-->\n+)?```{language}\n((?s:.*?))```", text)
    return [code for excuse, code in found if not excuse]


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name) for page in PAGES if blocks(page, "python")]
    + [pytest.param(text, id=name, marks=pytest.mark.slow) for name, text in RELEASED.items()],
)
def test_the_python_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "graphs", tmp_path / "graphs")
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them of the headings."""
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", prose(page), re.M)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_of_the_repository_exist(page):
    in_repository = re.findall(r"(?<![\w/.])(?:tests|tools|examples|graphs)/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in in_repository if not (ROOT / path).exists()] == []
    # A source may be named by the end of its path. A folder under ortclip/ would be a key of the state.
    sources = re.findall(r"`([\w/]+\.(?:py|c)(?=`)|(?!ortclip/)\w+/[\w/]+(?=/`))", prose(page))
    files = [path for folder in ("ortclip", "tests", "tools", "graphs") for path in (ROOT / folder).rglob("*")]
    assert [x for x in {*sources} - {*in_repository} if not any(path.match(x) for path in files)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_every_option_is_listed_and_the_config_example_works(run, tmp_path):
    page = ROOT / "docs/options.md"
    assert [name for name in OPTION_NAMES if f"`{name}`" not in page.read_text()] == []
    (tmp_path / "run.toml").write_text(blocks(page, "toml")[0])
    model = str(ROOT / "graphs/digits_mlp.onnxtxt")
    assert run("transform", model, "--config", "run.toml", "-o", "s.onnx")[0] == 0
    np.savez(tmp_path / "data.npz", x=normal(256, 64), labels=np.arange(256) % 10)
    assert run("train", model, "--config", "run.toml", "--data", "data.npz")[0] == 0
    assert (tmp_path / "tuned.onnx").exists()


def test_lion_from_the_manual_equals_its_float64_statement(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "lion.py").write_text(next(b for b in blocks(ROOT / "docs/optimizers.md", "python") if "Lion" in b))
    w, m = normal(50).astype(np.float64), 0
    stages = Stages({"w": w}, optimizer=runpy.run_path(str(tmp_path / "lion.py"))["Lion"](0.01, weight_decay=0.1))
    for step in range(30):
        g = normal(50, seed=step + 1).astype(np.float64)
        if step % 10 == 0:
            assert stages.step(w=g * np.inf).skipped
        stages.step(w=g)
        g *= min(1, 1 / (np.linalg.norm(g) + 1e-6))
        w, m = w - 0.01 * (np.sign(0.9 * m + 0.1 * g) + 0.1 * w), 0.99 * m + 0.01 * g
    assert_allclose(stages["w"], w, atol=1e-5)
