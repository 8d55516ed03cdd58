"""Streams the rows of a data set on the Hugging Face Hub."""

import re
from collections.abc import Iterator

from dryfit._base.errors import DryfitError, summarize
from dryfit._lengths.data_files import Row

HUB_DATA_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


class HubUnreadable(DryfitError):
    """The Hub did not give a data set's rows."""


def rows_on_hub(repository: str, subset: str | None) -> Iterator[Row]:
    """Yield the rows of the train split, without downloading the rest. `datasets` runs no script of a data set."""
    try:
        import datasets
    except ImportError as error:
        raise HubUnreadable("A Hub data set needs `datasets`. Install it with `pip install 'dryfit[data]'`.") from error
    try:
        stream = datasets.load_dataset(repository, subset, split="train", streaming=True)
        total = getattr((stream.info.splits or {}).get("train"), "num_examples", 0)
        for number, columns in enumerate(stream, 1):
            yield Row(f"Row {number} of {repository}", columns, number / total if total else 0.0)
    except Exception as error:  # the client's own errors have no common base
        raise HubUnreadable(
            f"--data finds no file {repository!r}, and cannot read it from Hugging Face ({summarize(error)}). "
            "Check the name, log in with `hf auth login` if it is private, or give --mean-seq instead."
        ) from error
