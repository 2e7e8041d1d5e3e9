"""Prints each result as it comes, and saves it at once, so that a run which is cut short loses nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Report:
    folder: Path

    def line(self, text: str) -> None:
        print(text, flush=True)
        with Path(self.folder, "results.md").open("a", encoding="utf-8") as file:
            print(text, file=file)

    def row(self, cells: Iterable[object]) -> None:
        self.line(f"| {' | '.join(map(str, cells))} |")

    def header(self, *cells: str) -> None:
        self.line("")
        self.row(cells)
        self.row(["---"] * len(cells))
