"""CSV and TSV files. The header tells which delimiter they use."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loraga.data.rows.row import MOST_ROW_CHARACTERS, Row, Rows, by_name, folded, too_long
from loraga.data.textfiles import open_text
from loraga.errors import LoraGAError

MOST_LINES_ABOVE_HEADER = 20
DELIMITERS = (",", ";", "\t", "|")
_NAME = re.compile(r"[^\W\d][\w .-]{0,40}")
_UNQUOTE = "If they are part of the text, set data.quoting to false."


def table_rows(path: Path, layouts: list[list[str]], quoting: bool, *, tabs: bool) -> Rows:
    """Every cell is text, as it was written."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    style: dict[str, Any] = {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), "")
        top = list(islice(lines, MOST_LINES_ABOVE_HEADER + 1))
        last, style["delimiter"], header = _find_header(top, path, layouts, style, tabs)
        header_width, widths = len(header), set()
        while header and not header[-1].strip():
            header.pop()
        names = [name.strip() for name in header]
        used = {folded(column) for columns in layouts for column in columns}
        least = max((number for number, name in enumerate(names) if folded(name) in used), default=0) + 1
        if len(layouts) == 1:
            _check_columns(
                Row(f"{path}, line {last}", by_name((name, object()) for name in header)), layouts[0]
            )
        padded = any(name != name.lstrip() for name in header[1:])  # as in "question, answer"
        row_lines: list[str] = []

        def kept_lines() -> Iterator[str]:
            size = 0
            for line in chain(top[last:], lines):
                size = len(line) + (size if row_lines else 0)
                if size > MOST_ROW_CHARACTERS:
                    raise too_long(where)
                row_lines.append(line)
                yield line

        reader = csv.reader(kept_lines(), strict=True, skipinitialspace=padded, **style)
        while True:
            where = f"{path}, line {last + reader.line_num + 1}"
            row_lines.clear()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise LoraGAError(
                    f"{where}: the quotation marks do not pair up ({error}). {_UNQUOTE}"
                ) from error
            if cells is None:
                return
            if _is_blank(cells, style["delimiter"]) or _is_header_again(cells, names, where):
                continue
            whole_rows = [line.count("\t") == len(header) - 1 > 0 for line in row_lines if line.strip()]
            if style["delimiter"] == "\t" and len(whole_rows) > 1 and all(whole_rows):
                raise LoraGAError(
                    f"{where}: quotation marks join {len(whole_rows)} rows into one. {_UNQUOTE}"
                )
            if any(cells[len(header) :]) or len(cells) < least:
                raise LoraGAError(
                    f"{where}: the row has {len(cells)} cell(s) and the header {len(header)}. A cell that "
                    f"holds {style['delimiter']!r} or a line break needs quotation marks."
                )
            # Delimiters may trail. But where the last column may be empty, one more can mean shifted cells.
            widths.add(max(len(cells), header_width))
            if len(widths) > 1 and least < len(header):
                raise LoraGAError(
                    f"{where}: this row and an earlier one have different numbers of cells. A cell that "
                    f"holds {style['delimiter']!r} needs quotation marks."
                )
            if padded:
                cells = _unpadded(cells, "".join(row_lines))
            yield Row(where, by_name(zip(header, cells, strict=False)))


def has_a_header(path: Path, layouts: list[list[str]]) -> bool:
    """Spreadsheets save a table as .txt too, with tabs. One word between commas may be prose."""
    with open_text(path) as file:
        first, *later = file.read(MOST_ROW_CHARACTERS).lstrip().split("\n")[: MOST_LINES_ABOVE_HEADER + 1]

    def has_a_layout(cells: list[str], least_columns: int) -> bool:
        names = {folded(cell).strip('"') for cell in cells}
        return any(names >= set(map(folded, each)) for each in layouts if len(each) >= least_columns)

    is_first = has_a_layout(re.split(f"[{''.join(DELIMITERS)}]", first), 1 if "\t" in first else 2)
    return is_first or any(has_a_layout(line.split("\t"), 2) for line in later)


def _unpadded(cells: list[str], written: str) -> list[str]:
    """Space inside quotation marks is the text's own."""
    return [cell if '"{}"'.format(cell.replace('"', '""')) in written else cell.strip() for cell in cells]


def _is_blank(cells: list[str], delimiter: str) -> bool:
    """Or the rule under a Markdown table's header."""
    filled = [bare for cell in cells if (bare := cell.strip())]
    return all(delimiter == "|" and re.fullmatch(":?-{3,}:?", cell) for cell in filled)


def _is_header_again(cells: list[str], names: list[str], where: str) -> bool:
    """As it is where two files were joined."""
    found, names = [bare for cell in cells if (bare := cell.strip('\ufeff" '))], list(filter(None, names))
    if len(names) > 1:  # one word alone may be a row's text
        found, names = list(map(folded, found)), list(map(folded, names))
    if found != names and sorted(found) == sorted(names):
        raise LoraGAError(f"{where}: the header comes again in another order. Give the parts as two files.")
    return found == names


def _check_columns(header: Row, columns: list[str]) -> None:
    try:
        for column in columns:
            header[column]
    except LoraGAError as error:
        raise LoraGAError(f"{header.where}: {error}") from error


def _find_header(
    top: list[str], path: Path, layouts: list[list[str]], style: dict[str, Any], tabs: bool
) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the first row that comes closest to having a layout's columns."""
    wanted = [set(map(folded, columns)) for columns in layouts]
    candidates: list[tuple[tuple[float, ...], int, str, list[str]]] = []
    headed: set[tuple[str, int]] = set()  # the delimiters and widths of the rows of names so far
    for number, line in enumerate(top, start=1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        if not line.strip("".join(DELIMITERS) + " \n") or line.lower().startswith("sep="):
            continue
        is_matched = bool(candidates) and max(candidates)[0][1] == 1
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, **style))
            cells = [re.sub(r'^(\s+)"(.*)"\s*$', r"\1\2", cell) for cell in cells]
            # Under another header, one word such as "text" is only a cell.
            least = 2 if is_matched or (delimiter, len(cells)) in headed else 1
            found = [(len(columns & set(map(folded, cells))), len(columns)) for columns in wanted]
            share = max(count / size * (count >= least) for count, size in found)
            may_be_a_title = sum(map(bool, cells)) == 1
            if len(layouts) > 1 and len(cells) > 1 and all(map(_NAME.fullmatch, cells[1:])):
                headed.add((delimiter, len(cells)))
            is_usual = delimiter == ("\t" if tabs else ",")
            is_sure = share == 1 and not may_be_a_title
            candidates.append(((is_sure, share, -number, len(cells), is_usual), number, delimiter, cells))
        if is_matched or max(candidates)[0][0]:  # a title's header must come next
            break
    if not candidates:
        raise LoraGAError(f"{path}: the file has no header and no rows.")
    _, number, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    return number, delimiter, cells
