"""A change to a trainer's config file, as results give it."""

from pydantic import JsonValue

from dryfit._results.base import Record


class ConfigEdit(Record):
    """One key's new value. `key` has dots between its levels, and is empty for a whole new file.

    `text` says it in the file's own syntax, and names the file unless that is MODEL.
    """

    file: str
    key: str
    value: JsonValue = None
    is_removed: bool = False
    text: str
