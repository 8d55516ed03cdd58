"""Keeps dryfit's changes to the process's global state away from the caller and from other threads."""

import logging
import os
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from dryfit._base.collector import collector_paused

# Loading and capture replace globals and put the old ones back. Two threads that overlapped would restore each other's
# replacements, so whoever replaces one holds this lock.
PROCESS_LOCK = threading.RLock()


@contextmanager
def seeded() -> Iterator[None]:
    """Take the process lock, seed the host's random streams, and restore the caller's streams afterwards."""
    with PROCESS_LOCK:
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
    """Lock and seed as `seeded` does, pause the cycle collector, and mute warnings."""
    # When the collector runs is chance, and would move lifetimes.
    with seeded(), collector_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        muted_level = logging.root.manager.disable
        try:
            logging.disable(logging.WARNING)
            yield
        finally:
            logging.disable(muted_level)
