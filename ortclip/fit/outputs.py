"""The files that a run writes: which of them it may replace, and how they stay in step with its checkpoint."""

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ortclip.data.model_files import find_settings
from ortclip.data.options import IMAGE_OPTIONS
from ortclip.errors import Error
from ortclip.files import (
    FOLDER,
    LOG,
    STATE,
    Claim,
    beside,
    check_writable,
    fingerprint,
    move_into_place,
    reserved,
)
from ortclip.finetune.peft_folder import CONFIG, FACTORS
from ortclip.finetune.runtime_adapter import SUFFIX
from ortclip.fit.model_spec import spec_of_step
from ortclip.fit.run_options import RunOptions
from ortclip.format.migrations import ANY_MODEL
from ortclip.format.position import position_in
from ortclip.format.signature import entries_of
from ortclip.tensor_files import TensorData
from ortclip.transforms.adapter_export import base_path, check_adapter_path, write_adapter
from ortclip.transforms.export import staged_export
from ortclip.transforms.folder_export import FolderExport
from ortclip.transforms.step import Step, inputs_of

_PROCESSOR = "preprocessor_config.json"
_PROCESSING = ("do_resize", "size", "crop_size", "do_normalize", "image_mean", "image_std")


class Outputs:
    """A checkpoint records the fingerprints of its model and its best state. By those, a later command knows them.

    Only the first rank reserves and writes.
    """

    def __init__(self, step: Step, plan: RunOptions) -> None:
        self._step, self._plan = step, plan
        self._earlier: Mapping[str, Any] = {}
        self._held = ExitStack()
        self._folder: FolderExport | None = None

    def reserve(self, reads: Sequence[Path]) -> None:
        """Refuses the run unless all outputs are its to write. They then stay so until `release`."""
        plan = self._plan
        if plan.adapter is not None:
            check_adapter_path(self._step, plan.adapter)
        kinds = {
            plan.checkpoint: STATE,
            plan.output: plan.output_kind,
            plan.best: STATE,
            plan.log: LOG,
            plan.plot: None,
        }
        paths = [path for path in (plan.checkpoint, plan.output, plan.best, plan.log, plan.plot) if path is not None]
        adapter_paths = [] if plan.adapter is None else [plan.adapter, *self._adapter_files()]
        for index, path in enumerate(paths):
            if path.resolve() in [other.resolve() for other in (*paths[:index], *adapter_paths)]:
                raise Error(f"{path}: is the name of two outputs. Choose another for one.")
        for path in paths:
            check_writable(path, *reads, *inputs_of(self._step, path), claim=Claim(kinds[path]))
        if plan.output is not None and plan.output_kind == FOLDER:
            self._folder = self._folder_export(plan.output)
            self._folder.check(reads)
        for path in (*paths, *adapter_paths[:1]):
            self._held.enter_context(reserved(path))
        if plan.checkpoint is None:
            return
        self._earlier = self._saved_position()
        if not plan.resume and self._earlier.get("finished") is False:
            raise Error(f"{plan.checkpoint}: holds an unfinished run. Continue it with --resume, or delete it.")
        for path, claim in self._claims().items():
            check_writable(path, claim=claim)
        if plan.best is not None:
            self._held.enter_context(reserved(self.pending_best))
            self._settle_best()
            self._held.callback(self._settle_best)

    def release(self) -> None:
        self._held.close()

    @functools.cached_property
    def pending_best(self) -> Path:
        """A new best state waits here for the next checkpoint. Until then, the last checkpoint needs its own."""
        if self._plan.best is None:  # a run without checkpoints needs it only while it lasts
            return Path(self._held.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "best")
        return beside(self._plan.best, "best")

    def publish_best(self, checksum: int | None) -> None:
        if self._plan.best is not None and self._pending_has(checksum):
            move_into_place(self.pending_best, self._plan.best)

    def best_file(self, checksum: int | None) -> Path | None:
        """The file that has this best state."""
        if self._pending_has(checksum):
            return self.pending_best
        found = None if self._plan.best is None else entries_of(self._plan.best).get("checksum")
        return self._plan.best if found is not None and checksum == found else None

    @contextmanager
    def staged_results(self, weights: Mapping[str, TensorData]) -> Iterator[str]:
        """Yields their fingerprint, for the checkpoint that is written before the model moves into place."""
        plan = self._plan
        if plan.adapter is not None:
            write_adapter(self._step, weights, plan.adapter)
        if plan.output is None:
            yield fingerprint(self._adapter_files()[0])
            return
        claim, folder = self._claims()[plan.output], self._folder
        with folder.staged(weights) if folder else staged_export(self._step, weights, plan.output, claim) as written:
            yield fingerprint(written)

    def _folder_export(self, folder: Path) -> FolderExport:
        """With the tokenizer and the processing of images that the run was given in place of the model's own."""
        reading = self._plan.reading
        tokenizer = None if reading.tokenizer is None else find_settings(reading.tokenizer).folders[-1]
        export = FolderExport(self._step, folder, tokenizer=tokenizer)
        spec = spec_of_step(self._step, export.settings)
        has_images = any(len(x.dims or ()) == 4 for x in spec.inputs.values()) and export.settings.file(_PROCESSOR)
        if has_images and any(getattr(reading, name) for name in IMAGE_OPTIONS):
            from ortclip.data.image_processing import Pixels  # which needs the extra data

            used = Pixels(spec, reading).processor.to_dict()
            export.changes[_PROCESSOR] = {key: used[key] for key in _PROCESSING if used.get(key) is not None}
        return export

    def _adapter_files(self) -> list[Path]:
        """The first has the weights."""
        if (path := self._plan.adapter) is None:
            return []
        return [path, base_path(path)] if path.suffix == SUFFIX else [path / FACTORS, path / CONFIG]

    def _claims(self) -> dict[Path, Claim]:
        plan, earlier = self._plan, self._earlier

        def is_its_model(file: Path) -> bool:
            return earlier.get("exported") in (ANY_MODEL, fingerprint(file))

        def goes_with_the_output(_: Path) -> bool:
            results = filter(None, (plan.output, *self._adapter_files()[:1]))
            return plan.resume or any(file.exists() and is_its_model(file) for file in results)

        def is_a_best(file: Path) -> bool:
            has_owner = bool(earlier) or plan.checkpoint not in plan.default_names
            is_recorded = earlier.get("best_checksum", False) == entries_of(file).get("checksum", True)
            return is_recorded or (has_owner and "best" in entries_of(file))

        claims = {
            plan.output: Claim(
                plan.output_kind,
                plan.output not in plan.default_names,
                lambda file: plan.resume and file == plan.output and is_its_model(file),
                "Give -o with a new name, or with this one to replace it.",
            ),
            plan.checkpoint: Claim(
                STATE,
                plan.checkpoint not in plan.default_names,
                goes_with_the_output,
                "Continue it with --resume, or give --checkpoint with a new name, or with this one to replace it.",
            ),
            plan.best: Claim(STATE, False, is_a_best, "Move it away, or give the checkpoint another name."),
        }
        return {path: claim for path, claim in claims.items() if path is not None}

    def _pending_has(self, checksum: int | None) -> bool:
        is_possible = self._plan.keep_best and checksum is not None
        return is_possible and entries_of(self.pending_best).get("checksum") == checksum

    def _settle_best(self) -> None:
        """A run may have stopped between its checkpoint and its best state, or before that checkpoint."""
        self.publish_best(self._saved_position().get("best_checksum"))
        self.pending_best.unlink(missing_ok=True)

    def _saved_position(self) -> Mapping[str, Any]:
        return {} if self._plan.checkpoint is None else position_in(self._plan.checkpoint)
