"""Choosing the reader for a path, and the formats that need no help."""

from itertools import chain
from pathlib import Path

from loraga.data.rows.columns import Rows, picked, positions_of
from loraga.data.rows.jsonfiles import json_rows
from loraga.data.rows.tables import table_rows
from loraga.data.spec import Data
from loraga.errors import LoraGAError, import_extra


def read_rows(data: Data, columns: list[str]) -> Rows:
    path = Path(data.path)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_rows(path, columns)
    if suffix in (".csv", ".tsv"):
        return table_rows(path, columns, data.quoting)
    if suffix == ".parquet":
        return _parquet_rows(path, columns)
    if path.is_file():
        raise LoraGAError(f"{path}: the name must end in .jsonl, .json, .csv, .tsv or .parquet.")
    return _hub_rows(data, columns)


def _parquet_rows(path: Path, columns: list[str]) -> Rows:
    parquet = import_extra("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            present = file.schema_arrow.names
            names = {column: present[i] for column, i in positions_of(columns, present, str(path)).items()}
            batches = file.iter_batches(batch_size=16, columns=list(set(names.values())))
            for number, row in enumerate(
                chain.from_iterable(batch.to_pylist() for batch in batches), start=1
            ):
                yield f"{path}, row {number}", {column: row[name] for column, name in names.items()}
    except (OSError, ValueError) as error:
        raise LoraGAError(f"{path}: cannot be read as Parquet: {error}") from error


def _hub_rows(data: Data, columns: list[str]) -> Rows:
    datasets = import_extra("datasets", "data")
    try:
        rows = datasets.load_dataset(data.path, data.name, split=data.split, streaming=True)
        for number, row in enumerate(rows, start=1):
            where = f"{data.path}, row {number}"
            yield where, picked(row, columns, where)
    except LoraGAError:
        raise
    except Exception as error:  # the library has a different error for each way of failing
        raise LoraGAError(f"{data.path}: not a data file, nor a data set that loads: {error}") from error
