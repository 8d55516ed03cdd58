"""Fixtures that the tests of the `weights` commands share."""

import shutil

import pytest
from weight_reference import save_model

from dryfit import weights


@pytest.fixture
def small_pieces(monkeypatch):
    """A small model then crosses every boundary that a large one does."""
    monkeypatch.setattr("dryfit._commands.weights.layout.SHARD_CAP_BYTES", 4096)
    monkeypatch.setattr("dryfit._commands.weights.encoding._BAND_BYTES", 1500)
    monkeypatch.setattr("dryfit._commands.weights.checkpoint._WINDOW_ITEMS", 400)
    monkeypatch.setattr("dryfit._commands.weights.decoding._STEP_ITEMS", 400)
    monkeypatch.setattr("dryfit._commands.weights.unpacking.FILE_CAP_BYTES", 30_000)


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_model(folder, "llama", tied=False)
    return folder


@pytest.fixture
def llama(saved_llama, tmp_path):
    return shutil.copytree(saved_llama, tmp_path / "llama")


@pytest.fixture
def cache(llama, tmp_path, small_pieces):
    weights.pack(llama, tmp_path / "cache", quant="q4f16_1")
    return tmp_path / "cache"
