"""Switches on, together, everything that makes a meta run behave as a CUDA run would."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from dryfit._base.collector import collector_paused
from dryfit._capture import cuda_kernels, torch_private  # noqa: F401  (importing registers the kernels)
from dryfit._capture.card import CARD, Card
from dryfit._capture.log import Log
from dryfit._capture.python_calls import PythonCalls
from dryfit._capture.recorder import Recorder


@contextmanager
def seeded() -> Iterator[None]:
    """Fixes the host's random draws without touching the caller's, and lets no library fetch code."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        # Left to itself, transformers may download kernels from the Hub and run their code.
        with torch.random.fork_rng(devices=[]), patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def isolated() -> Iterator[None]:
    """Seeded, and with the warnings muted that concern only a real run."""
    muted_level = logging.root.manager.disable
    try:
        logging.disable(logging.WARNING)
        # When the collector runs is chance, and would move lifetimes.
        with seeded(), collector_paused(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(muted_level)


@contextmanager
def recording(card: Card) -> Iterator[None]:
    token = CARD.set(card)
    try:
        with torch_private.KERNEL_LAYER.on(), PythonCalls(card.log), Recorder(card.log):
            yield
    finally:
        card.log.is_open = False
        CARD.reset(token)


@contextmanager
def weightless() -> Iterator[None]:
    """For building a model: tensors are made on the meta device, and those that it reads still have values."""
    log = Log()
    try:
        with torch.device("meta"), PythonCalls(log, is_building=True), Recorder(log):
            yield
    finally:
        log.is_open = False
        log.ops.clear()
