"""Compiles and loads each region's kernels, and admits only those that agree with their ONNX bodies on the device."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from ortclip.backends.backend import DeviceFault, warn_once
from ortclip.backends.gpu.codegen import Launch, TritonKernel, launches_of
from ortclip.backends.gpu.compiler import digest
from ortclip.backends.gpu.drivers import Driver
from ortclip.backends.gpu.schedule.scheduler import LoopRegion
from ortclip.backends.gpu.trials import Launches, Trials
from ortclip.errors import Error

# For the dry run, whose stand-in for a GPU computes nothing.
_UNTRIED = "ORTCLIP_SKIP_TRIALS"


class Kernels:
    def __init__(self, regions: Sequence[LoopRegion], driver: Driver, trials: Trials) -> None:
        self._driver, self._trials = driver, trials
        self._ways = {region: [_Ways(ways) for ways in launches_of(region)] for region in regions}
        distinct = {ways.best.kernel: ways for launches in self._ways.values() for ways in launches}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:  # Triton compiles outside Python's lock
            self._choices = {kernel: pool.submit(ways.first_to_suit, driver) for kernel, ways in distinct.items()}
        self._objections: dict[tuple[TritonKernel, ...], str | None] = {}

    def of(self, region: LoopRegion) -> Launches:
        """Raises Error, with the reason, if the region must do without."""
        chosen = [ways[self._choices[ways.best.kernel].result()] for ways in self._ways[region]]
        launches = [(launch, self._driver.load(launch.kernel)) for launch in chosen]
        if (kernels := tuple(launch.kernel for launch in chosen)) not in self._objections:
            self._objections[kernels] = self._verdict(region, launches)
        if (objection := self._objections[kernels]) is not None:
            raise Error(objection)
        return launches

    def _verdict(self, region: LoopRegion, launches: Launches) -> str | None:
        """The objection to these kernels, if any. It is cached beside the binary, for each kind of device."""
        cache = get_cache_manager(launches[0][1].key)
        name = f"verdict-{digest(self._driver.model, [loaded.key for _, loaded in launches])[:16]}"
        if (path := cache.get_file(name)) is not None:
            return Path(path).read_text(encoding="utf-8") or None
        if os.environ.get(_UNTRIED) == "1":
            warn_once(f"{_UNTRIED} is set, so the generated GPU kernels are not held to their ONNX bodies.")
            return None
        if not self._device_computes:
            raise DeviceFault("The GPU gets a plain multiplication wrong or fails at it. Check its driver.")
        try:
            objection = self._trials.objection(region, launches)
        except Error as error:
            if self._trials.device_computes():
                raise
            # After an illegal address, the driver refuses all further work of this process.
            cache.put(f"it crashed the GPU in an earlier run ({error})".encode(), name)
            raise DeviceFault(
                f"A generated kernel crashed the GPU in its trial ({error}). "
                "Run the program again: standard operators will take that kernel's place."
            ) from error
        cache.put((objection or "").encode(), name)
        return objection

    @functools.cached_property
    def _device_computes(self) -> bool:
        return self._trials.device_computes()


class _Ways:
    """The ways to do one launch, written only when they are asked for."""

    def __init__(self, ways: Iterator[Launch]) -> None:
        self.best, self._later = next(ways), ways
        self._written = [self.best]

    def __getitem__(self, index: int) -> Launch:
        self._written += itertools.islice(self._later, max(index + 1 - len(self._written), 0))
        return self._written[index]

    def first_to_suit(self, driver: Driver) -> int:
        """If none does, the last still runs where only the registers are short."""
        while not driver.suits(self._written[-1].kernel) and (launch := next(self._later, None)) is not None:
            self._written.append(launch)
        return len(self._written) - 1
