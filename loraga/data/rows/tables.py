"""CSV and TSV files. The header tells which delimiter they use."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loraga.data.rows.columns import MOST_ROW_CHARACTERS, Rows, folded, positions_of, too_long
from loraga.data.textfiles import check_text, open_text
from loraga.errors import LoraGAError

MOST_LINES_ABOVE_HEADER = 20
DELIMITERS = (",", ";", "\t", "|")


def table_rows(path: Path, columns: list[str], quoting: bool) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    style: dict[str, Any] = {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), "")
        top = list(islice(lines, MOST_LINES_ABOVE_HEADER + 1))
        last, style["delimiter"], header = _find_header(top, path, columns, style)
        positions = positions_of(columns, header, f"{path}, line {last}")
        padded = any(name != name.lstrip() for name in header[1:])  # as in "question, answer"
        row_size = 0

        def checked_lines() -> Iterator[str]:
            nonlocal last, row_size
            for line in chain(top[last:], lines):
                last, row_size = last + 1, row_size + len(line)
                if row_size > MOST_ROW_CHARACTERS:
                    raise too_long(where)
                check_text(line, path, last)
                yield line

        reader = csv.reader(checked_lines(), strict=True, skipinitialspace=padded, **style)
        while True:
            where, row_size = f"{path}, line {last + 1}", 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise LoraGAError(
                    f"{where}: the quotation marks do not pair up ({error}). If they are part of the text, "
                    "set data.quoting to false."
                ) from error
            if cells is None:
                return
            if not "".join(cells).strip() or [c.strip("\ufeff ") for c in cells] == [
                h.strip() for h in header
            ]:
                continue  # a blank row, or the header again where two files were joined
            if any(cells[len(header) :]) or len(cells) <= max(positions.values()):
                raise LoraGAError(
                    f"{where}: the row has {len(cells)} cell(s) and the header {len(header)}. A cell that "
                    f"holds {style['delimiter']!r} or a line break needs quotation marks."
                )
            yield where, {name: cells[i].strip() if padded else cells[i] for name, i in positions.items()}


def _find_header(
    top: list[str], path: Path, columns: list[str], style: dict[str, Any]
) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the first row that names the most of the wanted columns."""
    delimiters = sorted(DELIMITERS, key=lambda each: each != ("\t" if path.suffix.lower() == ".tsv" else ","))
    wanted, best, best_score = set(map(folded, columns)), None, (-1, 0)
    for number, line in enumerate(top, start=1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        if not line.strip("".join(DELIMITERS) + " \n") or line.lower().startswith("sep="):
            continue
        for delimiter in delimiters:
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, **style))
            cells = [re.sub(r'^(\s+)"(.*)"\s*$', r"\1\2", cell) for cell in cells]
            score = len(wanted & set(map(folded, cells))), len(cells)
            # A later line wins only with more wanted columns; a later delimiter also with more cells.
            if score[0] > best_score[0] or (best is not None and best[0] == number and score > best_score):
                best, best_score = (number, delimiter, cells), score
        if best_score[0] == len(wanted):
            break
    if best is None:
        raise LoraGAError(f"{path}: the file has no header and no rows.")
    check_text(top[best[0] - 1], path, best[0])
    while best[2] and not best[2][-1].strip():
        best[2].pop()
    return best
