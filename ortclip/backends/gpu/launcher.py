"""The Python side of launch.c: the library, and the orders that tell one of its nodes what to do."""

import ctypes
import functools
import importlib.util
from collections.abc import Hashable, Iterable, Sequence

from ortclip.backends.gpu.codegen import Launch
from ortclip.backends.gpu.drivers import Driver, Loaded
from ortclip.backends.gpu.source_lines import Pointer
from ortclip.errors import Error
from ortclip.graph.dims import Dim, Dims
from ortclip.graph.tensor import Tensor

_NUMBER, _POINTER = range(2)


@functools.cache
def _library() -> ctypes.CDLL:
    """The cache holds it open: the runtime would unload it with the first session that ends."""
    spec = importlib.util.find_spec("ortclip.backends.gpu._launch")
    if spec is None or spec.origin is None:
        raise Error("their launcher is not built. Install ortclip again")
    return ctypes.CDLL(spec.origin)


def library_for(driver: Driver) -> str:
    """The path to register with a session."""
    library = _library()
    entries = (ctypes.c_void_p * len(driver.entries))(*(ctypes.cast(f, ctypes.c_void_p) for f in driver.entries))
    if library.ortclip_use_driver(driver.provider.encode(), entries, ctypes.c_size_t(len(entries))):
        raise Error("this process has used them with another provider already")
    return library._name


class Orders:
    """A node's inputs are these words, the unknown sizes in the order of `atoms`, and the tensors that it reads.

    Its outputs are the tensors that it writes.
    """

    def __init__(
        self, read: Sequence[Tensor], written: Sequence[Tensor], launches: Sequence[tuple[Launch, Loaded]]
    ) -> None:
        self.atoms: dict[Hashable, int] = {}
        self._operands = {x: index for index, x in enumerate((*read, *written))}
        self.words = [len(read), len(written)]
        for x in (*read, *written):
            self._shape(x.dims)
        self.words.append(len(launches))
        for launch, loaded in launches:
            self.words += [loaded.function, loaded.threads, loaded.shared_bytes]
            self._number(launch.grid())
            self.words.append(int(launch.room is not None))
            self._arguments(launch.work[0].arguments if launch.room is None else launch.table())

    def _shape(self, dims: Dims) -> None:
        self.words.append(len(dims))
        for dim in dims:
            self._number([(dim, 1)])

    def _arguments(self, arguments: Sequence[Pointer | Dim]) -> None:
        self.words.append(len(arguments))
        for x in arguments:
            if isinstance(x, Pointer):
                self.words += [_POINTER, self._operands[x.tensor], x.start * int(x.tensor.dtype.itemsize)]
            else:
                self.words.append(_NUMBER)
                self._number([(x, 1)])

    def _number(self, quotients: Iterable[tuple[Dim, int]]) -> None:
        match list(quotients):
            case [(int(fixed), 1)]:
                self.words.append(fixed)
            case factors:
                self.words.append(-len(factors))
                for dim, divisor in factors:
                    atoms = [] if isinstance(dim, int) else [atom for atom, power in dim.powers for _ in range(power)]
                    self.words += [divisor, dim if isinstance(dim, int) else dim.coefficient, len(atoms)]
                    self.words += [self.atoms.setdefault(atom, len(self.atoms)) for atom in atoms]
