"""AMD's MIGraphX provider, which compiles a whole graph."""

from collections.abc import Mapping

from ortclip.backends.backend import Backend
from ortclip.backends.rewrites import forms, operators
from ortclip.backends.stream import Stream, hip_stream
from ortclip.errors import Error


class MIGraphX(Backend):
    name, runtime_name = "migraphx", "MIGraphXExecutionProvider"
    remedy = "rocminfo"
    device, several_devices = "cuda", True
    in_place, compiles = False, True
    operators = operators.MIGRAPHX
    rewrites = (forms.even_pads, forms.max_pool_by_taps, forms.pad_every_axis, *forms.TESTS_BY_COMPARISON)

    def stream(self, toolkit: str) -> Stream:
        return hip_stream(self.device_id)

    def memory(self, knows_vendors: bool) -> str:
        """Since the runtime knows vendors, "cuda" means NVIDIA's."""
        return "gpu" if knows_vendors else "cuda"

    def check_placement(self, on_device: int, on_host: Mapping[str, int]) -> None:
        """With more than ten nodes that it cannot take, it takes none, and says nothing."""
        if on_host and not on_device:
            raise Error(
                "MIGraphX has left the whole model to the CPU, as it does when it lacks more than ten of its nodes. "
                "`ortclip transform --target migraphx` names operators that it lacks. Or use the provider 'cpu'."
            )
