"""Finds and checks the data set that --data names, so that a bad one fails before a machine is rented."""

import csv
import gzip
import os
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._base.errors import DryfitError, suggest, summarize
from dryfit._base.text_file import FilePath
from dryfit._lengths.data_files import SUFFIXES, files_at, rows_in
from dryfit._lengths.hub_data import HUB_DATA_ID
from dryfit._lengths.tokens import BYTES_PER_TOKEN
from dryfit._workload.option import in_words

_FORMS = (("input_ids",), ("messages",), ("text",), ("prompt", "completion"))  # in the order that packing.py tries
_CHECKED_RECORDS = 100_000
_LONGEST_HEADER_CHARACTERS = 2**16
_UNPACKED_TIMES = 5  # an allowance for compression
_HUB_TIMEOUT_SECONDS = 10


class DataSet(NamedTuple):
    """A file, a folder of files that end in `suffix`, or a Hub id, which has no suffix."""

    source: str
    suffix: str | None = None
    is_tokenized: bool | None = None  # None where the columns could not be read
    disk_bytes: int = 0  # the files and the copy that `datasets` makes
    rough_tokens: float | None = None
    warnings: tuple[str, ...] = ()


def find_data(given: FilePath) -> DataSet:
    name = os.fspath(given)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a very long name)
        try:
            return _local(path.resolve())
        except (OSError, EOFError, ValueError, csv.Error) as error:
            raise DryfitError(f"--data cannot read {name} ({summarize(error)}). Repair it, or name another.") from error
    if isinstance(given, str) and not name.endswith(SUFFIXES) and (hub := HUB_DATA_ID.fullmatch(name)):
        return _on_hub(name, hub[1], hub[2])
    raise DryfitError(f"--data finds no {name!r}. Give a local file or folder, or a Hub id such as OWNER/NAME:SUBSET.")


def _local(path: Path) -> DataSet:
    files, suffix = files_at(path)
    for file in files if suffix != ".parquet" else ():
        _check_plainly_saved(file, suffix)
    nbytes, is_packed = sum(file.stat().st_size for file in files), suffix.endswith((".gz", ".parquet"))
    data = DataSet(str(path), suffix, disk_bytes=nbytes * (1 + (2 * _UNPACKED_TIMES if is_packed else 1)))
    if suffix == ".parquet":
        forms = {_form(columns, str(file)) for file in files if (columns := _parquet_columns(file)) is not None}
    else:
        samples = [_sample(file, suffix, max(_CHECKED_RECORDS // len(files), 1)) for file in files]
        forms = {form for form, _ in samples}
        if all(tokens is not None for _, tokens in samples):
            data = data._replace(rough_tokens=sum(tokens or 0 for _, tokens in samples))
        elif not is_packed and ("input_ids",) not in forms:
            data = data._replace(rough_tokens=nbytes / BYTES_PER_TOKEN)
    if len(forms) > 1:
        raise DryfitError(f"The files in {path} have different columns. Keep those of one kind.")
    return data._replace(is_tokenized=("input_ids",) in forms) if forms else _unchecked(data, "pyarrow is missing")


def _check_plainly_saved(file: Path, suffix: str) -> None:
    """The job reads its data with `datasets`, which takes only UTF-8, commas and the columns' exact names."""
    if suffix.startswith(".tsv"):
        raise DryfitError(f"The emitted job reads no TSV. Save {file} as CSV.")
    with (gzip.open if suffix.endswith(".gz") else open)(file, "rt", encoding="utf-8-sig", newline="") as text:
        first_line = text.readline(_LONGEST_HEADER_CHARACTERS)
    if suffix.startswith(".csv"):
        _form(next(csv.reader([first_line]), []), f"Read with commas, {file}")


def _sample(file: Path, suffix: str, limit: int) -> tuple[tuple[str, ...], float | None]:
    """Check a file's first records. Return the columns to train on, and about how many tokens it has if it ended."""
    form: tuple[str, ...] = ()
    count, tokens = 0, 0.0
    for count, row in enumerate(islice(rows_in([file], suffix), limit), 1):  # noqa: B007
        where, record = row.place, row.columns
        if not isinstance(record, dict):
            raise DryfitError(f'{where} is no JSON object. Write each as {{"text": "..."}}.')
        form = form or _form(record, where)
        tokens += sum(_rough_tokens(column, record.get(column), where) for column in form)
    if not tokens:
        raise DryfitError(f"{file} holds nothing to train on. Name another with --data.")
    return form, tokens if count < limit else None


def _form(columns: Collection[Any], where: str) -> tuple[str, ...]:
    if form := next((form for form in _FORMS if all(column in columns for column in form)), None):
        return form
    raise DryfitError(
        f"{where} has {in_words([repr(column) for column in columns]) or 'no columns'}, and training needs text, "
        "messages, input_ids, or prompt and completion. Rename or add a column."
    )


def _rough_tokens(column: str, value: Any, where: str) -> float:
    if column == "input_ids":
        if isinstance(value, list) and all(isinstance(token, int) and token >= 0 for token in value):
            return len(value)
        expected = "a list of token ids"
    elif column == "messages":
        if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
            return sum(len(f"{turn['role']}{turn.get('content')}") for turn in value) / BYTES_PER_TOKEN
        expected = 'a list such as [{"role": "user", "content": "..."}]'
    elif isinstance(value, str):
        return len(value) / BYTES_PER_TOKEN
    else:
        expected = "a string"
    raise DryfitError(f"{where} needs {expected} in {column!r}. Repair it.")


def _parquet_columns(file: Path) -> list[str] | None:
    try:
        from pyarrow import parquet
    except ImportError:
        return None
    return list(parquet.read_schema(file).names)


def _on_hub(source: str, repository: str, subset: str | None) -> DataSet:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        card = huggingface_hub.dataset_info(repository, timeout=_HUB_TIMEOUT_SECONDS).card_data
    except errors.GatedRepoError as error:
        raise DryfitError(
            f"{repository} is gated. Accept its terms on Hugging Face, and run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DryfitError(
            f"--data finds no {repository!r}, here or on Hugging Face. Check it; a private one needs `hf auth login`."
        ) from error
    except Exception:  # the client's own network errors have no common base
        return _unchecked(DataSet(source), "Hugging Face could not be reached")
    subsets = _by_subset(card and card.get("configs"))
    default = next((name for name, stated in subsets.items() if stated.get("default") or len(subsets) == 1), "default")
    if subsets and (subset or default) not in subsets:
        nearest = suggest(subset, subsets) if subset else ""
        raise DryfitError(f"{repository} has subsets.{nearest} Name one, as in {repository}:{next(iter(subsets))}.")
    stated = _by_subset(card and card.get("dataset_info")).get(subset or default, {})
    if (splits := _names(stated.get("splits"))) and "train" not in splits:
        raise DryfitError(f"{source} has no split named train, only {in_words(splits)}. Download one, and pass that.")
    if not (columns := _names(stated.get("features"))):
        return _unchecked(DataSet(source), "its card lists no columns")
    return DataSet(source, is_tokenized=_form(columns, source) == ("input_ids",))


def _by_subset(entries: Any) -> dict[str, dict[str, Any]]:
    listed = entries if isinstance(entries, list) else [entries]
    return {str(entry.get("config_name", "default")): entry for entry in listed if isinstance(entry, dict)}


def _names(entries: Any) -> list[str]:
    return [str(entry.get("name")) for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _unchecked(data: DataSet, reason: str) -> DataSet:
    return data._replace(warnings=(f"The data was not checked ({reason}). `python train.py --check` does so for free",))
