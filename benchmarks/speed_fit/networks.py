"""Holds the kernels' corrections as tensors that can be trained, and applies them to batches of samples."""

import numpy as np
import torch

from dryfit._estimate.timing.features import CARD
from dryfit._estimate.timing.kernel_time import MATRIX_FAMILIES, UNITS, corrected_seconds, units_of
from speed_fit.dataset import Sample

HIDDEN_UNITS = {"matmul": 16, "convolution": 24, "depthwise": 12, "attention": 8, "streaming": 16, "fused": 12}
SHAPE_RIDGE = {"hidden": 6e-5, "output": 4e-4, "direct": 4e-4}
# Language models use these families at sizes, and on cards, that few whole runs cover, so they are held stiffer.
STIFFNESS = {"matmul": 4, "attention": 4}
CARD_RIDGE = 5e-3
SHARED_RIDGE = 1.2e-3
OFFSET_RIDGE = 1.5e-2


class Launches:
    """The launches of one family in all the samples, end to end, so that a batch of them is quick to take."""

    def __init__(self, family: str, samples: list[Sample], gpus: list[str]) -> None:
        held = [sample.launches[family] for sample in samples if family in sample.launches]
        self.ideal, self.shape, self.card, self.copies = map(np.concatenate, zip(*held, strict=True))
        self._counts = np.array([len(s.launches[family][0]) if family in s.launches else 0 for s in samples])
        self._starts = np.cumsum(self._counts) - self._counts
        first_rows = np.repeat([gpus.index(sample.gpu) * len(UNITS) for sample in samples], self._counts)
        self._offset_rows = first_rows + units_of(family, self.card)

    def of(self, batch: np.ndarray) -> list[torch.Tensor]:
        """Return each launch's place in the batch, its row of the GPUs' offsets, and its four arrays."""
        counts = self._counts[batch]
        places = np.repeat(np.arange(len(batch)), counts)
        rows = np.arange(len(places)) + (self._starts[batch] - np.cumsum(counts) + counts)[places]
        arrays = (self._offset_rows, self.ideal, self.shape, self.card, self.copies)
        return [torch.from_numpy(places), *(torch.from_numpy(array[rows]) for array in arrays)]


class Networks:
    """A network for each family of kernels, and for each measured GPU the offsets that its specification leaves."""

    def __init__(self, samples: list[Sample]) -> None:
        generator, cards = torch.Generator().manual_seed(0), len(CARD.names)
        self._gpus = sorted({sample.gpu for sample in samples})
        self._launches = {family: Launches(family, samples, self._gpus) for family in HIDDEN_UNITS}
        self._offsets = torch.zeros(len(self._gpus) * len(UNITS), 4, requires_grad=True)
        self._shared_card = [torch.zeros(cards, 4, requires_grad=True) for _ in range(2)]
        self._nets = {}
        for family, units in HIDDEN_UNITS.items():
            shapes = self._launches[family].shape
            net = {
                "hidden": 0.3 * torch.randn(shapes.shape[1], units, generator=generator),
                "hidden_bias": 0.3 * torch.randn(units, generator=generator),
                "output": torch.zeros(units, 4),
                "direct": torch.zeros(shapes.shape[1], 4),
                "card": torch.zeros(cards, 4),
                "bias": torch.tensor([-1.0, -1.0, -2.5, 0.0]),
            }
            self._nets[family] = {name: tensor.requires_grad_() for name, tensor in net.items()}
            self._nets[family] |= {"lowest": torch.tensor(shapes.min(0)), "highest": torch.tensor(shapes.max(0))}

    def _whole(self, family: str) -> dict[str, torch.Tensor]:
        """Return a family's network, with the GPU weights that it shares with similar families added in.

        Sharing lets a family that was measured on few GPUs learn from the others how GPUs differ.
        """
        net = self._nets[family]
        return net | {"card": net["card"] + self._shared_card[family in MATRIX_FAMILIES]}

    def trained(self) -> list[torch.Tensor]:
        own = [tensor for net in self._nets.values() for tensor in net.values() if tensor.requires_grad]
        return [*own, *self._shared_card, self._offsets]

    def kernel_seconds(self, batch: np.ndarray) -> torch.Tensor:
        """Return the total kernel time of the samples at these indices, as a differentiable tensor."""
        total = torch.zeros(len(batch))
        for family, launches in self._launches.items():
            places, offset_rows, *features, copies = launches.of(batch)
            offsets = self._offsets.index_select(0, offset_rows)
            seconds = corrected_seconds(torch, family, self._whole(family), *features, offsets)
            total = total.index_add(0, places, seconds * copies)
        return total

    def penalty(self) -> torch.Tensor:
        own = sum(
            STIFFNESS.get(family, 1) * sum(ridge * net[name].square().sum() for name, ridge in SHAPE_RIDGE.items())
            + CARD_RIDGE * net["card"].square().sum()
            for family, net in self._nets.items()
        )
        shared = sum(weights.square().sum() for weights in self._shared_card)
        return own + SHARED_RIDGE * shared + OFFSET_RIDGE * self._offsets.square().sum()

    def constants(self) -> dict:
        def listed(tensor: torch.Tensor) -> list:
            return tensor.detach().double().numpy().round(4).tolist()

        return {
            "kernels": {family: {name: listed(t) for name, t in self._whole(family).items()} for family in self._nets},
            "offsets": dict(zip(self._gpus, listed(self._offsets.view(-1, len(UNITS), 4)), strict=True)),
        }
