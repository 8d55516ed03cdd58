"""Fits the kernels' corrections by gradient descent, and the host's and the links' few constants by least squares."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.schedule import StepTimeline, costs_of
from dryfit._hardware.gpus import find_gpu
from speed_fit.dataset import Sample
from speed_fit.networks import Networks
from speed_fit.single_ops import timed_collectives

# Samples drawn from each table for one step, and the table's weight in the loss.
TABLES = {
    "timm_train": (32, 1.5),
    "timm_infer_eager": (48, 1.5),
    "timm_infer_compiled": (40, 1.0),
    "lambda": (12, 0.5),
    "neusight": (16, 0.8),
    "llm_train": (8, 0.5),
    "hf_finetune": (3, 0.15),
    "hf_generate": (2, 0.05),
    "ops_gemm_bf16_fp8": (256, 0.5),
    "ops_attention_bf16": (128, 0.15),
    "ops_matmul_fp32": (256, 0.4),
    "ops_conv_fp32": (128, 0.15),
    "ops_vector_fp32": (128, 0.15),
}
STEPS, ROUGH_STEPS = 4000, 300
LEARNING_RATE = 0.018
SMOOTH_ERROR = 0.03  # below this the loss is quadratic, and above it linear
_FIRST_OP_SECONDS = 9e-6


class System(NamedTuple):
    """The host's and the links' constants, and how long they make each simulated run wait."""

    constants: dict
    waiting_seconds: dict[int, float]  # by the sample's id, which forked workers share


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


def fit_system(samples: list[Sample], collectives: dict[str, float]) -> System:
    """Fit the host's time for an op and the collectives' contention, with kernels from a rough fit of other runs."""
    constants = {"host": {"op_seconds": _FIRST_OP_SECONDS}, "collectives": collectives | {"contention": 0.1}}
    scheduled = [sample for sample in samples if sample.program]
    rough = constants | fit([sample for sample in samples if not sample.program], System(constants, {}), ROUGH_STEPS)
    waiting = {id(sample): _scheduled_seconds(sample, rough)[1] for sample in scheduled}
    rough = fit(samples, System(constants, waiting), ROUGH_STEPS)
    generating, sharded = ([s for s in scheduled if s.table == table] for table in ("hf_generate", "llm_train"))
    _fit_one(rough, "host", "op_seconds", np.arange(6e-6, 16e-6, 0.5e-6), generating[::2])
    _fit_one(rough, "collectives", "contention", np.arange(0, 0.95, 0.1), sharded[::5])
    return System(constants, {id(sample): _scheduled_seconds(sample, rough)[1] for sample in scheduled})


def _scheduled_seconds(sample: Sample, constants: dict) -> tuple[float, float]:
    """Return the simulated step's time, and the part of it in which no kernel runs."""
    timeline = StepTimeline(sample.program, costs_of(sample.program, find_gpu(sample.gpu), constants), constants)
    return timeline.seconds, timeline.host_wait_seconds + timeline.link_wait_seconds


def _fit_one(constants: dict, section: str, name: str, candidates: np.ndarray, samples: list[Sample]) -> None:
    """Set one constant to the candidate value with the least total log error."""

    def error(value: float) -> float:
        constants[section][name] = float(value)
        return sum(abs(math.log(_scheduled_seconds(sample, constants)[0] / sample.seconds)) for sample in samples)

    constants[section][name] = float(min(candidates, key=error))


def _batches(samples: list[Sample], steps: int) -> tuple[np.ndarray, torch.Tensor]:
    """Return the samples' indices for each step, and the weight of each place in a batch."""
    tables, random = defaultdict(list), np.random.default_rng(0)
    for index, sample in enumerate(samples):
        tables[sample.table].append(index)
    drawn, weights = [], []
    for table, members in tables.items():
        # Drawing by the root of a group's size keeps large families, and well-covered cards, from ruling the fit.
        keys = [(samples[index].group, samples[index].gpu) for index in members]
        sizes, (count, weight) = Counter(keys), TABLES[table]
        chances = np.array([sizes[key] ** -0.5 for key in keys])
        drawn.append(random.choice(members, (steps, count), p=chances / chances.sum()))
        weights += [weight / count] * count
    return np.concatenate(drawn, axis=1), torch.tensor(weights)


def fit(samples: list[Sample], system: System, steps: int = STEPS) -> dict:
    """Fit the kernels' corrections, and return them with the system's constants."""
    networks, (batches, weights) = Networks(samples), _batches(samples, steps)
    measured = torch.tensor([sample.seconds for sample in samples])
    waiting = torch.tensor([system.waiting_seconds.get(id(sample), 0.0) for sample in samples])
    # For a run whose step is not simulated, the host matters only as its time nears the GPU's.
    op_seconds = system.constants["host"]["op_seconds"]
    host = torch.tensor([0.0 if sample.program else sample.host_units * op_seconds for sample in samples])
    # Lambda ran tuned implementations, whose overall speed is no evidence about stock models.
    tuned = sorted({sample.group for sample in samples if sample.table == "lambda"})
    is_tuned = torch.tensor([[float(sample.group == group) for group in tuned] for sample in samples])
    tuning = torch.zeros(len(tuned), requires_grad=True)

    optimizer = torch.optim.Adam([*networks.trained(), tuning], betas=(0.9, 0.99), fused=True)
    learning_rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps, pct_start=0.1)
    for batch in batches:
        kernels = networks.kernel_seconds(batch)
        predicted = kernels * (1 + (host[batch] / kernels) ** 6) ** (1 / 6) + waiting[batch]
        errors = torch.log(predicted / measured[batch]) + is_tuned[batch] @ tuning
        optimizer.zero_grad()
        (torch.sqrt(errors**2 + SMOOTH_ERROR**2) @ weights + networks.penalty()).backward()
        torch.nn.utils.clip_grad_norm_(networks.trained(), 1.0)
        optimizer.step()
        learning_rate.step()
    return system.constants | networks.constants()
