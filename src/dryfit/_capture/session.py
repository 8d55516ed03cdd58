"""Switches on, together, everything that makes a meta run behave as a CUDA run would."""

import gc
import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from dryfit._capture import cuda_kernels, torch_private  # noqa: F401  (importing registers the kernels)
from dryfit._capture.card import CARD, Card
from dryfit._capture.log import Log
from dryfit._capture.python_calls import PythonCalls
from dryfit._capture.recorder import Recorder


@contextmanager
def isolated() -> Iterator[None]:
    """Fixes random draws without touching the caller's, and mutes warnings that concern only a real run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    was_collecting, muted_level = gc.isenabled(), logging.root.manager.disable
    try:
        gc.disable()  # when the collector runs is chance, and would move lifetimes
        logging.disable(logging.WARNING)
        # Left to itself, transformers may download kernels from the Hub and run their code.
        no_remote_code = patch.dict(os.environ, USE_HUB_KERNELS="NO")
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), no_remote_code:
            warnings.simplefilter("ignore")
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        logging.disable(muted_level)
        if was_collecting:
            gc.enable()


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
