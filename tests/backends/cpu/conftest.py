import onnxruntime
import pytest


@pytest.fixture(autouse=True, scope="module")
def without_an_arena():
    """Each tensor is then an allocation of its own, so that AddressSanitizer sees a kernel step outside it."""

    def options(make=onnxruntime.SessionOptions):
        made = make()
        made.enable_cpu_mem_arena = made.enable_mem_pattern = False
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", options)
        yield
