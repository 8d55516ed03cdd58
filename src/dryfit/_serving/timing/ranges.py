"""The ranges around a deployment's figures, and the warnings that explain an unusually wide one."""

import math
from typing import NamedTuple

from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.timing.constants import stored_fit


class Spreads(NamedTuple):
    """The factors from each figure to either end of its range."""

    ttft: float
    tpot: float
    throughput: float
    warnings: tuple[str, ...] = ()


def spreads(model: ServedModel, replica: Replica) -> Spreads:
    widths = stored_fit()["widths"]
    return Spreads(math.exp(widths["ttft"]), math.exp(widths["tpot"]), math.exp(widths["throughput"]))
