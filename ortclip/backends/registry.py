"""Every backend by its name."""

from ortclip.backends.backend import Backend
from ortclip.backends.cpu.backend import Cpu
from ortclip.backends.gpu.backend import Cuda, Rocm
from ortclip.backends.migraphx import MIGraphX
from ortclip.backends.web import Web

# Best first. Those after the CPU are used only when asked for.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Cuda(), Rocm(), MIGraphX(), Cpu(), Web())}
