"""How long a config file says to train."""

from typing import NamedTuple

from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.keys import Keys

_TRAINER_EPOCHS, _TORCHTITAN_STEPS = 3, 10_000  # their defaults


class Duration(NamedTuple):
    """Passes over the data, or else a count of optimizer steps."""

    epochs: float = 1
    steps: int | None = None


def duration_of(config: TrainerConfig | None) -> Duration:
    if config is None or config.main is None:
        return Duration()
    keys = Keys(config.main.label, config.main.keys)
    if config.trainer == "torchtitan":
        return Duration(steps=keys.table("training").count("steps", most=2**40) or _TORCHTITAN_STEPS)
    steps = keys.count("max_steps", least=-1, most=2**40) or 0
    usual = 1 if config.trainer == "axolotl" else _TRAINER_EPOCHS
    return Duration(keys.number("num_epochs", "num_train_epochs") or usual, steps if steps > 0 else None)
