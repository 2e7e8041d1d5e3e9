import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import ortclip
from tests.autodiff.harness import parsed, run

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py"))
PAGE = TOOL["PAGE"].read_text(encoding="utf-8")


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < TOOL["OPSET"], reason="this onnx package lacks some operators")
def test_the_tables_are_current():
    assert TOOL["page"]() == PAGE, "run python tools/operator_table.py"


@pytest.mark.usefixtures("own_rules")
def test_the_example_rule_gives_the_right_gradient():
    model = parsed("""g (float[2, 2] x) => (float loss) <float[2, 2] w = {2, 1, -1, 3}, float[2, 2] inverse> {
        inverse = com.microsoft.Inverse(w)  p = MatMul(x, inverse)  loss = ReduceSumSquare<keepdims=0>(p) }""")
    with pytest.raises(ortclip.Error, match="Inverse: it has no gradient rule"):
        ortclip.gradients(model)

    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})

    x, w = torch.tensor([[1.0, 2], [3, 5]]), torch.tensor([[2.0, 1], [-1, 3]], requires_grad=True)
    _, gradient = run(ortclip.gradients(model), {"x": x.numpy()})
    np.testing.assert_allclose(gradient, torch.autograd.grad((x @ w.inverse()).square().sum(), w)[0], rtol=1e-5)
