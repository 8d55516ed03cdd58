"""Lists all that users may rely on, a promise a line. Run it to add new promises to public_surface.txt."""

import inspect
from pathlib import Path
from typing import get_args

import typer

import dryfit
from dryfit._cli.app import app
from dryfit._commands.show.result_kinds import KINDS
from dryfit._workload.keywords import WorkloadOptions

PROMISED = Path(__file__).with_suffix(".txt")


def exported():
    for module in (dryfit, dryfit.weights):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"name {path}"
            if inspect.isfunction(value):
                yield from (f"argument {path} {argument}" for argument in arguments_of(value))
    for name, kind in WorkloadOptions.__annotations__.items():
        choices = [choice for member in get_args(kind) for choice in get_args(member) if isinstance(choice, str)]
        yield from (f"workload {name}{suffix}" for suffix in ("", *(f"={choice}" for choice in choices)))


def arguments_of(function):
    """Each by itself, so that a new one breaks nothing. A new one that is required shows in the last line."""
    parameters = inspect.signature(function).parameters.values()
    for place, parameter in enumerate(parameters):
        bare = parameter.replace(annotation=parameter.empty)
        yield f"{place}:{bare}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else str(bare)
    yield f"requires({','.join(p.name for p in parameters if p.default is p.empty and 'VAR' not in p.kind.name)})"


def flags(command=None, path="dryfit"):
    command = command or typer.main.get_command(app)
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"flag {path} {spelling}" for spelling in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def keys(schema, definitions, path):
    """With their types. A record that several results hold is listed once, under its own name."""
    for name, field in schema["properties"].items():
        yield f"key {path}.{name}: {type_of(field, definitions)}"


def type_of(field, definitions):
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return name if "properties" in definitions[name] else type_of(definitions[name], definitions)
    if "anyOf" in field:
        return "|".join(type_of(member, definitions) for member in field["anyOf"])
    inner = field.get("items") or field.get("additionalProperties")
    return field.get("type", "any") + (f"[{type_of(inner, definitions)}]" if isinstance(inner, dict) else "")


def json_keys():
    for name, kind in KINDS.items():
        schema = kind.model_json_schema(mode="serialization")
        definitions = schema.get("$defs", {})
        yield f"format {name}: {kind.__name__}"
        for title, record in {kind.__name__: schema, **definitions}.items():
            yield from keys(record, definitions, title) if "properties" in record else ()


def surface():
    return {*exported(), *flags(), *json_keys()}


if __name__ == "__main__":
    kept = set(PROMISED.read_text().splitlines()) if PROMISED.exists() else set()
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(kept | surface())))
