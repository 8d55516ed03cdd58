"""Applies edits to the text of a trainer's files, which keep their comments, order and quoting."""

import json
from collections.abc import MutableMapping, Sequence
from typing import Any

import yaml

from dryfit._base.errors import DryfitError
from dryfit._trainer_configs.config_file import ConfigFile
from dryfit._trainer_configs.writing.edit import REMOVED, Edit
from dryfit._trainer_configs.writing.yaml_splicing import as_block, with_value


def edited_text(file: ConfigFile, edits: Sequence[Edit]) -> str:
    """Return the text of a file that has its new keys and its old text. A new file has no text yet."""
    if not file.text:
        return new_text(file)
    try:
        edited = file.with_text(file.text)
        for edit in (edit for edit in edits if edit.kind == file.kind):
            if file.format == "toml":
                edited = edited.with_text(_toml_with(edited.text, edit))
            else:
                edited = edited.with_text(with_value(edited.text, edit.path, edit.value, edited.keys, edit.after))
    except (DryfitError, yaml.YAMLError) as error:
        raise _not_editable(file) from error
    if json.dumps(_stated(edited.keys), default=str) != json.dumps(_stated(file.keys), default=str):
        raise _not_editable(file)
    return edited.text


def new_text(file: ConfigFile) -> str:
    import tomlkit

    if file.format == "toml":
        return tomlkit.dumps(file.keys)
    return json.dumps(file.keys, indent=2) + "\n" if file.format == "json" else as_block(file.keys)


def _stated(content: Any) -> Any:
    """Return parsed content in one order, and without the keys that are null, which say nothing."""
    if not isinstance(content, dict):
        return content
    return {str(key): _stated(content[key]) for key in sorted(content, key=str) if content[key] is not None}


def _not_editable(file: ConfigFile) -> DryfitError:
    return DryfitError(
        f"{file.label} cannot be edited in place, as happens where a YAML anchor ties a changed key to another. "
        "Write its values out, or drop --emit and make the plan's changes by hand."
    )


def _toml_with(text: str, edit: Edit) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    table: MutableMapping[str, Any] = document
    for name in edit.path[:-1]:
        table = table[name]
    if edit.value is REMOVED:
        del table[edit.path[-1]]
    else:
        table[edit.path[-1]] = edit.value
    return tomlkit.dumps(document)
