"""Finds the model that a trainer's config names."""

from dataclasses import replace

from dryfit._base.errors import DryfitError, ModelError
from dryfit._models.architectures import known_config
from dryfit._models.find_model import find_model, find_pretrained
from dryfit._models.model_spec import ModelSpec
from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.named_paths import find_path
from dryfit._trainer_configs.readers.axolotl import dequantizes

_OTHER_WAY = "pass the model's folder, its config.json or a built-in name as MODEL, and add --config {}."


def named_model(config: TrainerConfig, revision: str | None) -> ModelSpec:
    """Return the main file's model. A file can name only weights and configs, and never code to run."""
    assert config.main is not None
    label, name = config.main.label, config.model
    if not name:
        raise ModelError(f"{label} names no model in {config.model_key}. Set that, or {_OTHER_WAY.format(label)}")
    if config.trainer == "torchtitan":
        return find_model(name, revision)
    path = find_path(name, config.main)
    revision = revision or (config.revision if config.revision != "main" else None)
    try:
        is_here = path is not None and (path.is_file() or any(path.glob("*config.json")))
        return find_pretrained(path if path and is_here else name, revision)
    except DryfitError as error:
        if path is None and (known := known_config(name)):
            is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
            note = (
                f"{name} {'is not here' if is_path else 'could not be fetched'}, so dryfit's own {known[0]} stands in"
            )
            return ModelSpec(name, "config", known[1], None if is_path else name, warnings=(note,))
        reason = str(error).partition(". ")[0].removesuffix(".")
        step = "Run `hf auth login`" if "gated" in reason else "Check the name"
        raise ModelError(
            f"{label} has the {config.model_key} {name!r}, which cannot be used: {reason}. "
            f"{step}, or {_OTHER_WAY.format(label)}"
        ) from error


def as_trained(spec: ModelSpec, config: TrainerConfig) -> tuple[ModelSpec, TrainerConfig]:
    """Return the model as the trainer loads it, and the config with the revision that was used."""
    if spec.adapter and config.options.get("lora"):
        note = f"{spec.name} is an adapter, so its base is trained with the config's LoRA"
        spec, config = replace(spec, adapter=None), replace(config, assumptions=(*config.assumptions, note))
    if spec.kind == "config" and config.main and dequantizes(Keys(config.main.label, config.main.keys)):
        spec = replace(
            spec, content={key: value for key, value in spec.content.items() if key != "quantization_config"}
        )
    if spec.commit and spec.name == config.model and config.revision not in (None, "main"):
        config = replace(config, options={**config.options, "revision": config.revision})
    return spec, config
