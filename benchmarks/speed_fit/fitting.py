"""Fits the kernels' corrections by gradient descent, and the host's and the links' few constants by least squares."""

import copy
import math
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.kernel_time import corrected_seconds
from dryfit._estimate.timing.schedule import StepTimeline, costs_of
from dryfit._hardware.gpus import find_gpu
from speed_fit.dataset import Sample
from speed_fit.single_ops import timed_collectives

HIDDEN_UNITS = {"matmul": 16, "convolution": 24, "depthwise": 12, "attention": 8, "streaming": 16, "fused": 6}
# Samples drawn from each table for one step, and the table's weight in the loss.
TABLES = {
    "timm_train": (48, 1.5),
    "timm_infer_eager": (64, 1.5),
    "timm_infer_compiled": (32, 0.6),
    "lambda": (24, 0.5),
    "neusight": (16, 0.5),
    "llm_train": (16, 0.5),
    "hf_finetune": (6, 0.15),
    "hf_generate": (4, 0.05),
    "ops_gemm_bf16_fp8": (256, 0.5),
    "ops_attention_bf16": (256, 0.15),
    "ops_matmul_fp32": (256, 0.4),
    "ops_conv_fp32": (256, 0.15),
    "ops_vector_fp32": (128, 0.15),
}
RIDGE = {"hidden": 2.5e-4, "output": 1.5e-3, "direct": 1.3e-3, "card": 6e-3}
SHARED_RIDGE = 1e-3
MATRIX_FAMILIES = ("matmul", "convolution", "attention")
STEPS = 2400
SMOOTH_ERROR = 0.04  # below this the loss is quadratic, and above it linear


def fit_collectives(measurements: Path) -> dict[str, float]:
    """Fit the links' latencies and efficiencies to the measured collectives."""
    rows = list(timed_collectives(measurements))
    start = {
        "latency_seconds": 5e-6,
        "hop_seconds": 1e-6,
        "ramp_seconds": 1e-5,
        "nvlink_efficiency": 0.8,
        "nvlink_growth": 0.1,
        "pcie_pair_efficiency": 0.6,
        "pcie_shared_efficiency": 0.2,
    }

    def errors(logs: np.ndarray) -> list[float]:
        constants = dict(zip(start, np.exp(logs), strict=True))
        return [
            math.log(collective_seconds(kernel, gpu, Nodes(8), constants) / seconds) for gpu, kernel, seconds in rows
        ]

    # Plain least squares, so that hosts with poor PCIe count in full.
    return dict(zip(start, np.exp(least_squares(errors, np.log(list(start.values()))).x).tolist(), strict=True))


def scheduled_seconds(sample: Sample, constants: dict) -> tuple[float, float]:
    """Return the simulated step's time, and the part of it in which no kernel runs."""
    timeline = StepTimeline(sample.program, costs_of(sample.program, find_gpu(sample.gpu), constants), constants)
    return timeline.seconds, timeline.host_wait_seconds + timeline.link_wait_seconds


def _fit_one(constants: dict, section: str, name: str, candidates: np.ndarray, samples: list[Sample]) -> None:
    """Set one constant to the candidate value with the least total log error."""

    def error(value: float) -> float:
        constants[section][name] = float(value)
        return sum(abs(math.log(scheduled_seconds(sample, constants)[0] / sample.seconds)) for sample in samples)

    constants[section][name] = float(min(candidates, key=error))


class _Nets:
    """The trainable correction networks, one for each family of kernels."""

    def __init__(self, samples: list[Sample]) -> None:
        generator = torch.Generator().manual_seed(0)
        self.nets = {}
        self.shared_card: dict[bool, torch.Tensor] = {}
        for family, units in HIDDEN_UNITS.items():
            held = [sample.launches[family] for sample in samples if family in sample.launches]
            shapes, cards = np.concatenate([arrays[1] for arrays in held]), held[0][2].shape[1]
            net = {
                "hidden": 0.3 * torch.randn(shapes.shape[1], units, generator=generator),
                "hidden_bias": 0.3 * torch.randn(units, generator=generator),
                "output": torch.zeros(units, 4),
                "direct": torch.zeros(shapes.shape[1], 4),
                "card": torch.zeros(cards, 4),
                "bias": torch.tensor([-1.0, -1.0, -2.5, 0.0]),
            }
            self.shared_card.setdefault(family in MATRIX_FAMILIES, torch.zeros(cards, 4, requires_grad=True))
            self.nets[family] = {name: tensor.requires_grad_() for name, tensor in net.items()}
            self.nets[family] |= {"lowest": torch.tensor(shapes.min(0)), "highest": torch.tensor(shapes.max(0))}

    def whole(self) -> dict[str, dict[str, torch.Tensor]]:
        """Return each family's network, with the GPU weights that it shares with similar families added in.

        Sharing lets a family that was measured on few GPUs learn from the others how GPUs differ.
        """
        return {
            family: net | {"card": net["card"] + self.shared_card[family in MATRIX_FAMILIES]}
            for family, net in self.nets.items()
        }

    def trained(self) -> list[torch.Tensor]:
        own = [tensor for net in self.nets.values() for tensor in net.values() if tensor.requires_grad]
        return own + list(self.shared_card.values())

    def kernel_seconds(self, samples: list[Sample]) -> torch.Tensor:
        """Return each sample's total kernel time, as a differentiable tensor."""
        total = torch.zeros(len(samples))
        for family, net in self.whole().items():
            held = [
                (index, sample.launches[family]) for index, sample in enumerate(samples) if family in sample.launches
            ]
            if held:
                *features, copies = (
                    torch.from_numpy(np.concatenate(parts)) for parts in zip(*(h[1] for h in held), strict=True)
                )
                owners = torch.from_numpy(np.repeat([h[0] for h in held], [len(h[1][3]) for h in held]))
                total = total.index_add(0, owners, corrected_seconds(torch, family, net, *features) * copies)
        return total

    def penalty(self) -> torch.Tensor:
        own = sum(weight * net[name].square().sum() for net in self.nets.values() for name, weight in RIDGE.items())
        return own + SHARED_RIDGE * sum(weights.square().sum() for weights in self.shared_card.values())

    def as_lists(self) -> dict:
        return {
            family: {name: tensor.detach().double().numpy().round(4).tolist() for name, tensor in net.items()}
            for family, net in self.whole().items()
        }


def fit(samples: list[Sample], collectives: dict[str, float]) -> dict:
    """Fit the kernel networks and the system's constants. The two fits alternate, since each depends on the other."""
    constants = {"host": {"op_seconds": 9e-6}, "collectives": copy.copy(collectives) | {"contention": 0.1}}
    nets, random = _Nets(samples), np.random.default_rng(0)
    tables = defaultdict(list)
    for sample in samples:
        tables[sample.table].append(sample)
    # Drawing by the root of a group's size keeps large families, and well-covered cards, from ruling the fit.
    chances = {}
    for table, members in tables.items():
        sizes = Counter((sample.group, sample.gpu) for sample in members)
        weights = np.array([sizes[sample.group, sample.gpu] ** -0.5 for sample in members])
        chances[table] = np.cumsum(weights / weights.sum())
    # Lambda ran tuned implementations, whose overall speed is no evidence about stock models.
    tuning = {sample.group: torch.zeros((), requires_grad=True) for sample in tables["lambda"]}
    trained = nets.trained()
    optimizer = torch.optim.Adam([*trained, *tuning.values()], lr=0.02, betas=(0.9, 0.99))
    learning_rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS, pct_start=0.1)
    waiting: dict[int, float] = {}
    scheduled = [sample for sample in samples if sample.program]

    for step in range(STEPS):
        if step in (STEPS // 10, STEPS // 2):
            _fit_system(constants | {"kernels": nets.as_lists()}, tables)
            current = constants | {"kernels": nets.as_lists()}
            waiting = {id(sample): scheduled_seconds(sample, current)[1] for sample in scheduled}
        batch, weights = [], []
        for table, members in tables.items():
            count, weight = TABLES[table]
            if waiting or not members[0].program:
                drawn = np.searchsorted(chances[table], random.random(count) * chances[table][-1])
                batch += [members[index] for index in drawn]
                weights += [weight / count] * count
        predicted = _with_waiting(nets.kernel_seconds(batch), batch, waiting, constants)
        offsets = torch.stack([tuning[s.group] for s in batch if s.table == "lambda"])
        errors = torch.log(predicted / torch.tensor([sample.seconds for sample in batch]))
        errors = errors.index_add(0, torch.tensor([i for i, s in enumerate(batch) if s.table == "lambda"]), offsets)
        loss = (torch.sqrt(errors**2 + SMOOTH_ERROR**2) * torch.tensor(weights)).sum() + nets.penalty()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        learning_rate.step()
    return constants | {"kernels": nets.as_lists()}


def _fit_system(constants: dict, tables: dict[str, list[Sample]]) -> None:
    _fit_one(constants, "host", "op_seconds", np.arange(5e-6, 13e-6, 0.5e-6), tables["hf_generate"][::2])
    _fit_one(constants, "collectives", "contention", np.arange(0, 0.45, 0.1), tables["llm_train"][::5])


def _with_waiting(kernel_seconds: torch.Tensor, samples: list[Sample], waiting: dict, constants: dict) -> torch.Tensor:
    """Add the waits for links and for the host to each sample's kernel time.

    For a run whose step is not simulated, the host matters only as its time nears the GPU's.
    """
    host = torch.tensor([0.0 if s.program else s.host_units * constants["host"]["op_seconds"] for s in samples])
    blended = kernel_seconds * (1 + (host / kernel_seconds) ** 6) ** (1 / 6)
    return blended + torch.tensor([waiting.get(id(sample), 0.0) for sample in samples])
