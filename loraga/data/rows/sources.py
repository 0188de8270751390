"""Choosing the reader for a path, and the formats that need no help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from loraga.data.rows.arrow import as_written
from loraga.data.rows.jsonfiles import json_rows
from loraga.data.rows.row import MOST_ROW_CHARACTERS, Row, Rows, too_long
from loraga.data.rows.tables import has_a_header, table_rows
from loraga.data.spec import Data
from loraga.data.textfiles import open_text
from loraga.errors import LoraGAError, import_extra, listed, warn

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
# A folder's README may set any others, and then only `datasets` can read it.
_NOT_READER_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "sep", "delimiter"}


def read_rows(data: Data, layouts: list[list[str]]) -> Rows:
    """`layouts` has the columns of each layout that would do. They help to find a table's header."""
    if data.split != "train" and all(Path(name).is_file() for name in data.path):
        warn(f"A file has no splits, so all of it is read, and not only {data.split!r}.")
    for name in chain.from_iterable(_files_of_split(name, data) or [name] for name in data.path):
        suffix = _suffix(path := Path(name))
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from json_rows(path, layouts, may_be_wrapped=suffix == ".json")
        elif suffix in (".csv", ".tsv") or (suffix == ".txt" and has_a_header(path, layouts)):
            yield from table_rows(path, layouts, data.quoting, tabs=suffix != ".csv")
        elif suffix == ".txt":
            yield from _lines(path, layouts)
        elif suffix == ".parquet":
            yield from _parquet_rows(path)
        elif path.is_file():
            raise LoraGAError(
                f"{path}: the name must end in .jsonl, .json, .csv, .tsv, .txt, .gz or .parquet."
            )
        else:
            yield from _hub_rows(name, data)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_of_split(name: str, data: Data) -> list[str]:
    """Of a folder. `datasets` says which they are, but does not read them: it would make 7.0 of 007."""
    if not (folder := Path(name)).is_dir():
        return []
    datasets = import_extra("datasets", "data")
    with _loading(name):
        config = datasets.load_dataset_builder(name, data.name).config
    splits, usual = config.data_files or {}, vars(type(config)())
    files = splits.get(data.split, [])
    has_options = any(vars(config).get(key) != usual[key] for key in usual.keys() - _NOT_READER_OPTIONS)
    if has_options or not all(_suffix(Path(file)) in _SUFFIXES for file in files):
        return []
    known = {Path(file).name for file in chain(*splits.values())}
    present = {path.name for path in folder.iterdir() if _suffix(path) in _SUFFIXES}
    if others := sorted(present - known):
        warn(f"No split of the data set {name} has {listed(others, 3)}. To read every file, give a pattern.")
    return list(files)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library has a different error for each way of failing
        raise LoraGAError(f"{name}: not a data file, nor a data set that loads: {error}") from error


def _lines(path: Path, layouts: list[list[str]]) -> Rows:
    json_row = re.compile(rf'\s*{{\s*"({"|".join(map(re.escape, chain(*layouts)))})"\s*:')
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MOST_ROW_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            if number == 1 and len(layouts) > 1 and json_row.match(line):
                raise LoraGAError(f"{path} holds JSON. Rename it to .jsonl, or set data.text to 'text'.")
            if line.strip():
                yield Row(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _parquet_rows(path: Path) -> Rows:
    parquet = import_extra("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=16))
            for number, row in enumerate(as_written(rows, file.schema_arrow, decode=True), start=1):
                yield Row(f"{path}, row {number}", row)
    except (OSError, ValueError) as error:
        raise LoraGAError(f"{path}: cannot be read as Parquet: {error}") from error


def _hub_rows(name: str, data: Data) -> Rows:
    datasets = import_extra("datasets", "data")
    with _loading(name):
        rows = datasets.load_dataset(name, data.name, split=data.split, streaming=True)
        schema = rows.features.arrow_schema if rows.features else []
        for number, row in enumerate(as_written(rows, schema, decode=False), start=1):
            yield Row(f"{name}, row {number}", row)
