import datetime
import gc
import json
import os
from pathlib import Path

import fork_server
import pytest
from hypothesis import settings
from typer.testing import CliRunner
from xdist.scheduler import LoadFileScheduling

import dryfit
from dryfit._cli.app import app

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests' own processes already fill the cores
gc.set_threshold(500_000)  # at the usual 700, a twentieth of the time goes to walking traces that have no cycles

FORKING_FILES = {"test_bench", "test_emit_runs", "test_large_values", "test_parallel", "test_pipeline_run"}


class FilesToWorkers(LoadFileScheduling):
    """Gives each file to one worker, and all that use `forked` to the same one, so that one server is started."""

    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return "forked" if Path(file).stem in FORKING_FILES else file


def pytest_xdist_make_scheduler(config, log):
    return FilesToWorkers(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of torch's and transformers' objects


@pytest.fixture(autouse=True, scope="session")
def own_folders(tmp_path_factory):
    """Keeps the tests away from the developer's calibration and trace cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("DRYFIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def fixed_day():
    """Keeps the built-in prices from growing old between two runs of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dryfit._hardware.prices.today", lambda: datetime.date(2026, 12, 29))
        yield


@pytest.fixture(scope="session")
def forked(tmp_path_factory):
    """Starts a script in a process that has the libraries imported, and has run no test."""
    fork_server.start_server(tmp_path_factory.mktemp("datasets"))
    return fork_server.Forked


@pytest.fixture
def cli():
    """Runs the command in this process. An exception that would have been a traceback fails the test."""
    return lambda *arguments: CliRunner().invoke(app, [str(part) for part in arguments], catch_exceptions=False)


@pytest.fixture
def config_file(tmp_path):
    def write(settings, name="config.json"):
        (tmp_path / name).write_text(json.dumps(settings))
        return str(tmp_path / name)

    return write


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """What `show` makes of a text or of bytes, under a name that tells nothing."""
    path = tmp_path_factory.mktemp("shown") / "file.txt"

    def show(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return dryfit.show(path, **options)

    return show
