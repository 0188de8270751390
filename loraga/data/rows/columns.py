"""What all formats share: finding the wanted columns, and the limit on a row."""

from collections.abc import Generator
from typing import Any

from loraga.errors import LoraGAError, listed

MOST_ROW_CHARACTERS = 1_000_000

Rows = Generator[tuple[str, dict[str, Any]], None, None]  # where a row is, and its wanted columns


def too_long(where: str) -> LoraGAError:
    return LoraGAError(f"{where}: a row may have at most {MOST_ROW_CHARACTERS:,} characters.")


def folded(name: str) -> str:
    return name.strip().casefold()


def positions_of(columns: list[str], present: list[str], where: str) -> dict[str, int]:
    """Letter case and padding count only where they tell two columns apart."""
    positions = {}
    for column in columns:
        matches = [i for i, name in enumerate(present) if name == column]
        matches = matches or [i for i, name in enumerate(present) if folded(name) == folded(column)]
        if len(matches) != 1:
            problem = "is no" if not matches else "is more than one"
            names = listed((f"{name!r:.40}" for name in present), 20)
            raise LoraGAError(f"{where}: there {problem} column {column!r}. The columns are: {names}.")
        positions[column] = matches[0]
    return positions


def picked(row: dict[str, Any], columns: list[str], where: str) -> dict[str, Any]:
    values = list(row.values())
    return {column: values[i] for column, i in positions_of(columns, list(row), where).items()}
