"""Defines the cross-validation folds."""

from collections import defaultdict
from typing import NamedTuple

from speed_fit.dataset import Sample

GROUP_FOLDS = 5
# Each trial drops everything that was measured on these cards, and on cards with the same chip.
CARD_FOLDS = (
    ("rtx-3090", "rtx-a6000", "a40", "t4", "h100-sxm", "h100-pcie", "h200-sxm", "h200-nvl", "gh200"),
    ("rtx-4090", "l40s", "rtx-6000-ada", "v100-pcie-32gb", "v100-sxm2-16gb", "v100-sxm2-32gb", "v100-sxm3-32gb", "p4"),
    ("rtx-pro-6000-maxq", "rtx-pro-6000-server", "rtx-5090", "a100-pcie-40gb", "a100-pcie-80gb", "l4"),
)


class Fold(NamedTuple):
    """The model groups or the GPUs that one fit leaves out."""

    kind: str  # "group" or "card"
    left_out: frozenset[str]

    def leaves_out(self, group: str, gpu: str) -> bool:
        return (group if self.kind == "group" else gpu) in self.left_out


def folds_of(samples: list[Sample]) -> list[Fold]:
    """Return the folds by model group and by GPU.

    Each table's groups are assigned to folds in rotation, alphabetically. A timm family is left out of all three timm
    tables at once.
    """
    groups = defaultdict(set)
    for sample in samples:
        if sample.run and sample.table != "lambda":
            groups[sample.table.partition("_")[0]].add(sample.group)
    dealt = [
        frozenset(group for names in groups.values() for group in sorted(names)[fold::GROUP_FOLDS])
        for fold in range(GROUP_FOLDS)
    ]
    return [Fold("group", names) for names in dealt] + [Fold("card", frozenset(cards)) for cards in CARD_FOLDS]
