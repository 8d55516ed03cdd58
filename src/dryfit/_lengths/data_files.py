"""Streams the rows of a data set's files, each with its number."""

import csv
import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._base.errors import DryfitError, summarize
from dryfit._base.text_file import refuse_lfs_pointer
from dryfit._workload.option import in_words

_TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
SUFFIXES = (".parquet", *_TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES))
MAX_ROW_CHARACTERS = 2**26
MAX_ARRAY_CHARACTERS = 2**28  # of a JSON file that is one array, which is read whole
_DELIMITERS = ",;\t"
_PARQUET_BATCH_ROWS = 256
# What lies beside the rows in a folder that `datasets` or the Hub wrote.
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "state.json")


class Row(NamedTuple):
    place: str  # such as "Line 7 of chats.jsonl"
    columns: Any
    read_share: float  # of the data set, up to this row; 0 where that is not known


def files_at(path: Path) -> tuple[list[Path], str]:
    """Return a file, or a folder's files of one kind, with their suffix."""
    listed = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [file for file in listed if file == path or not (file.name[0] == "." or file.name in _NOT_ROWS)]
    for suffix in SUFFIXES:
        if files := [file for file in found if file.name.lower().endswith(suffix)]:
            return files, suffix
    kinds = in_words([".parquet", *_TEXT_SUFFIXES], "or")
    raise DryfitError(f"--data takes files that end in {kinds}, and {path} has none. Convert or rename it.")


def rows_in(files: list[Path], suffix: str) -> Iterator[Row]:
    """Yield the files' rows in order. A file that cannot be read raises DryfitError."""
    file, earlier_bytes = files[0], 0
    try:
        sizes = [file.stat().st_size for file in files]
        for file, size in zip(files, sizes, strict=True):
            refuse_lfs_pointer(file)
            for place, columns, share in (
                _parquet_rows(file) if suffix == ".parquet" else _text_rows(file, suffix, size)
            ):
                yield Row(f"{place} of {file}", columns, (earlier_bytes + share * size) / max(sum(sizes), 1))
            earlier_bytes += size
    except UnicodeDecodeError as error:
        raise DryfitError(f"{file} is binary, or text in an old encoding. Save it as text in UTF-8.") from error
    except (OSError, EOFError, ValueError, csv.Error, RecursionError) as error:
        raise DryfitError(f"--data cannot read {file} ({summarize(error)}). Repair it, or name another.") from error


def _parquet_rows(file: Path) -> Iterator[Row]:
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise DryfitError("Reading Parquet needs pyarrow. Install it with `pip install 'dryfit[data]'`.") from error
    with parquet.ParquetFile(file) as table:
        rows = (row for batch in table.iter_batches(_PARQUET_BATCH_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Row(f"Row {number}", row, number / table.metadata.num_rows)


def _text_rows(file: Path, suffix: str, size: int) -> Iterator[Row]:
    with file.open("rb") as stored:
        unpacked = gzip.GzipFile(fileobj=stored) if suffix.endswith(".gz") else stored
        with io.TextIOWrapper(unpacked, json.detect_encoding(unpacked.peek(4)[:4]), newline="") as text:
            kind = suffix.removesuffix(".gz")
            read = _table_rows if kind in (".csv", ".tsv") else _plain_lines if kind == ".txt" else _json_rows
            for place, columns in read(text, file):
                yield Row(place, columns, stored.tell() / size)


def _lines(text: io.TextIOBase, file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise DryfitError(f"Line {number} of {file} is over the limit of 64 Mi characters. Split it.")
        if "\0" in line:
            raise DryfitError(f"Line {number} of {file} is binary, or has been overwritten with zeros. Repair it.")
        yield line


def _plain_lines(text: io.TextIOBase, file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(text, file), 1):
        if line.strip():
            yield f"Line {number}", {"text": line.strip()}


def _table_rows(text: io.TextIOBase, file: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # a field may be a whole document
    header = next((line for line in _lines(text, file) if line.strip()), "")
    delimiter = header[4] if header.startswith("sep=") else max(_DELIMITERS, key=header.count)
    header = text.readline() if header.startswith("sep=") else header
    names = [name.strip().lower() for name in next(csv.reader([header], delimiter=delimiter), [])]
    for number, cells in enumerate(csv.reader(_lines(text, file), delimiter=delimiter), 2):
        if any(cells[len(names) :]):
            raise DryfitError(f"Row {number} of {file} has more cells than its header. Quote texts that hold commas.")
        if any(map(str.strip, cells)):
            yield f"Row {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _json_rows(text: io.TextIOBase, file: Path) -> Iterator[tuple[str, Any]]:
    is_array = text.read(1024).lstrip().startswith("[")
    text.seek(0)
    if not is_array:
        for number, line in enumerate(_lines(text, file), 1):
            if line.strip():
                yield f"Line {number}", _parsed(line, file, number)
        return
    whole = text.read(MAX_ARRAY_CHARACTERS)
    if text.read(1):
        raise DryfitError(f"{file} is one JSON array, too large to read in pieces. Convert it to JSON Lines.")
    for number, row in enumerate(_parsed(whole, file), 1):
        yield f"Record {number}", row


def _parsed(text: str, file: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DryfitError(
            f"Line {line or error.lineno} of {file} is not JSON ({error.msg}). "
            "Write one record on each line, or one array of them."
        ) from error
