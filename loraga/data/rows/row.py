"""What all formats give: a row, whose columns are looked at only when they are used."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from loraga.errors import LoraGAError, listed

MOST_ROW_CHARACTERS = 1_000_000
TWO_VALUES = object()  # stands for a column that a row has twice


def too_long(where: str) -> LoraGAError:
    return LoraGAError(f"{where}: a row may have at most {MOST_ROW_CHARACTERS:,} characters.")


def folded(name: str) -> str:
    return name.strip().casefold()


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            found[name] = TWO_VALUES
    return found


@dataclass(frozen=True)
class Row:
    """Letter case and padding in a name count only where they tell two columns apart."""

    where: str
    cells: dict[str, Any]

    def __contains__(self, column: str) -> bool:
        return bool(self._matches(column))

    def __getitem__(self, column: str) -> Any:
        matches = self._matches(column)
        if len(matches) == 1 and self.cells[matches[0]] is not TWO_VALUES:
            return self.cells[matches[0]]
        problem = "is more than one" if matches else "is no"
        raise LoraGAError(f"there {problem} column {column!r}. {self.columns}")

    def get(self, column: str) -> Any:
        return self[column] if column in self else None  # noqa: SIM401

    @property
    def columns(self) -> str:
        return f"The columns are: {listed((f'{name!r:.40}' for name in self.cells), 20)}."

    def _matches(self, column: str) -> list[str]:
        return [column] if column in self.cells else [n for n in self.cells if folded(n) == folded(column)]


Rows = Generator[Row, None, None]
