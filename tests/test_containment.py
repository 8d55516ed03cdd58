"""A dry run harms nothing: the real files, a real run and local mocks are the independent answers."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from textwrap import dedent

import containment_operations
import psutil
import pytest
from containment_operations import make_tree, snapshot

from dryfit._containment.layer import scratch_layer
from dryfit._containment.process import Ending, run_to_end
from dryfit._containment.queries import is_query


def fingerprint(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size, path.lstat().st_mode) for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "out").mkdir(parents=True)
    for name in ("best.pt", "out/log.txt"):
        (folder / name).write_text("real")
    monkeypatch.chdir(folder)
    return folder


def contained(script):
    """Run a script that must succeed and leave the project alone. Return its changes and skipped commands."""
    before = fingerprint(Path.cwd())
    with scratch_layer() as layer:
        assert run_to_end([sys.executable, "-c", dedent(script)], layer.environment, 300) == Ending(0, False)
        changes = {os.path.relpath(change.path): change.action for change in layer.changes()}
        skipped = layer.skipped_commands()
    assert fingerprint(Path.cwd()) == before
    assert not layer.private_folder.parent.exists()
    return changes, skipped


def leaves(tree, prefix):
    for name, content in tree.items():
        if isinstance(content, dict):
            yield from leaves(content, prefix / name)
        else:
            yield prefix / name, content


def test_random_operations_give_the_results_of_the_real_file_system(tmp_path):
    for seed in range(20):
        for side in ("real", "layered"):
            make_tree(tmp_path / side / str(seed))
    layered, program = tmp_path / "layered", [sys.executable, containment_operations.__file__]
    before, untouched = dict(leaves(snapshot(layered), layered)), fingerprint(layered)
    subprocess.run([*program, tmp_path / "real", "150", tmp_path / "log"], check=True)
    with scratch_layer() as layer:
        run_to_end([*program, layered, "150", layer.private_folder / "log"], layer.environment, 300)
        assert json.loads((layer.private_folder / "log").read_text()) == json.loads((tmp_path / "log").read_text())
        changes = {change.path: change.action for change in layer.changes()}
    assert fingerprint(layered) == untouched
    after = dict(leaves(snapshot(tmp_path / "real"), layered))
    for path in before.keys() | after.keys():
        if path not in after or path not in before:
            assert changes[path] in ("changed", "created" if path in after else "deleted")
        elif before[path] != after[path]:
            assert changes[path] == "changed"


def test_all_python_processes_share_one_view(project, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with open("large.bin", "wb") as large:
        large.truncate(2**32)
    changes, _ = contained("""
        import sys
        assert sys.modules["sitecustomize"].OWN and not {"psutil", "pydantic", "dryfit"} & set(sys.modules)
        import multiprocessing, os, pathlib, socket, subprocess, tempfile
        os.environ["PYTHONPATH"] = "elsewhere"
        for method in ("fork", "spawn"):
            worker = multiprocessing.get_context(method).Process(target=os.mkdir, args=[method])
            worker.start(), worker.join()
        pathlib.Path("fork/helper.py").write_text("open('../out/log.txt', 'a').write('+')")
        pathlib.Path("fork/main.py").write_text("import helper")
        subprocess.run([sys.executable, "main.py"], cwd="fork", env={}, check=True)
        assert open("out/log.txt").read() == "real+"
        os.rename("large.bin", "old.bin"), os.utime("old.bin")
        assert os.stat("old.bin").st_size == 2**32 and os.stat("old.bin").st_blocks < 100
        os.fchmod(os.open("best.pt", os.O_RDONLY), 0o600)
        tempfile.mkstemp(), open(os.devnull, "w").write("x")
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("socket"), server.listen(), client.connect("socket"), os.unlink("socket")
    """)
    created = dict.fromkeys(["fork/helper.py", "fork/main.py", "spawn", "old.bin"], "created")
    assert changes == {**created, "large.bin": "deleted", "out/log.txt": "changed", "best.pt": "changed"}


def test_native_writers_go_to_the_layer(project):
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (loss)")
    changes, _ = contained("""
        import os, sqlite3, numpy, pyarrow.parquet, safetensors.torch, tokenizers, torch
        ones = torch.ones(3)
        torch.save(ones, "best.pt")
        assert torch.load("best.pt", mmap=True).equal(ones)
        os.mkdir("new")
        safetensors.torch.save_file({"a": ones}, "new/weights")
        assert safetensors.torch.load_file("new/weights")["a"].equal(ones)
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), ones), "new/traced"), torch.jit.load("new/traced")
        ones.numpy().tofile("new/array")
        assert numpy.memmap("new/array", "float32").sum() == 3
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "table")
        assert pyarrow.parquet.read_schema("table").names == ["a"]
        tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer"), tokenizers.Tokenizer.from_file("tokenizer")
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (1)")
        assert sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall() == [(1,)]
    """)
    created = dict.fromkeys(["new/weights", "new/traced", "new/array", "table", "tokenizer"], "created")
    assert changes == {**created, "best.pt": "changed", "runs.db": "changed"}


def test_other_programs_are_acted_out_or_skipped(project):
    changes, skipped = contained("""
        import os, subprocess, sys
        assert os.system("mkdir -p a/b && cp out/*.txt a/b; rm -rf out; cd a && echo 'x  y' | tr x z > note") == 0
        assert open("a/note").read() == "z  y\\n" and open("a/b/log.txt").read() == "real"
        assert subprocess.check_output(["uname"], text=True).strip() == os.uname().sysname
        subprocess.run(["sed", "-i", "s/real/lost/", "best.pt"], check=True)
        subprocess.run("rm $(ls)", shell=True, check=True)
        subprocess.run([sys.executable, "-Ic", "open('best.pt', 'w')"], check=True)
        try:
            sys.exit(subprocess.run(["not-installed"]))
        except FileNotFoundError:
            os.execvp("truncate" if sys.platform == "linux" else "tee", ["truncate", "-s0", "best.pt"])
    """)
    assert changes == {"a/b/log.txt": "created", "a/note": "created", "out/log.txt": "deleted"}
    assert skipped[:2] == ["sed -i s/real/lost/ best.pt", "rm $(ls)"] and len(skipped) == 4


def test_only_commands_that_read_are_queries():
    reading = ["git rev-parse HEAD", "git -C x status -s", "git config user.name", "ldconfig -p", "nvcc --version"]
    writing = ["git push", "git branch new", "git config a.b c", "git diff --output=x", "ldconfig", "sort -o x"]
    writing += ["find . -delete", "nvidia-smi -r", "aws s3 sync a b", "ffmpeg -i a b"]
    assert [line for line in reading + writing if is_query(line.split()[0], line.split()[1:])] == reading


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.methods.add(self.command)
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"{}")

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


def test_downloads_are_kept_and_nothing_is_uploaded(project, tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), MockHub)
    server.methods = set()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    (tmp_path / "mlflow.py").write_text("raise SystemExit('the tracker ran')")
    (tmp_path / "wandb.py").write_text("def init(mode): return mode")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf", "NO_PROXY": "*"}
    for name, value in {**settings, "HF_HUB_OFFLINE": 0, "WANDB_MODE": "online", "PYTHONPATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    changes, _ = contained("""
        import huggingface_hub as hub, mlflow.pytorch, wandb
        path = hub.hf_hub_download("someone/model", "config.json")
        open(path, "w").write("garbage")
        hub.hf_hub_download("someone/model", "other.json", local_dir="out")
        assert hub.create_repo("someone/new").repo_id == "someone/new"
        assert hub.HfApi().upload_folder(repo_id="someone/new", folder_path="out", run_as_future=True).result().oid
        hub.delete_repo("someone/model")
        assert wandb.init(mode="online") == "disabled"
        with mlflow.start_run() as run:
            mlflow.pytorch.log_model(None, run.info.run_id + "/model")
    """)
    server.shutdown()
    assert server.methods <= {"GET", "HEAD"}
    assert changes["out/other.json"] == "created"
    assert [path.read_text() for path in (tmp_path / "hf").rglob("config.json")] == ["{}"]


LEAVES_A_DAEMON = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.argv[1] == "deaf" or os._exit(7))
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print(os.getpid(), os.environ["TMPDIR"], flush=True)
        time.sleep(300)
    os._exit(0)
time.sleep(0.2 if sys.argv[1] == "quick" else 300)
os._exit(3)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")


@on_linux
@pytest.mark.parametrize(
    ("manner", "limit", "ending"),
    [("quick", 300, Ending(3, False)), ("slow", 1, Ending(7, True)), ("deaf", 1, Ending(-signal.SIGKILL, True))],
)
def test_no_process_outlives_the_script(manner, limit, ending, capsys):
    command = [sys.executable, "-S", "-c", LEAVES_A_DAEMON, manner]
    assert run_to_end(command, {"TMPDIR": ""}, limit, grace_seconds=1) == ending
    printed = capsys.readouterr()
    assert not printed.out and not psutil.pid_exists(int(printed.err))


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_dryfit(number):
    script = f"""
        import signal, sys
        from dryfit._containment.layer import scratch_layer
        from dryfit._containment.process import run_to_end
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with scratch_layer() as layer:
            run_to_end([sys.executable, "-c", {LEAVES_A_DAEMON!r}, "slow"], layer.environment, 300)
    """
    with subprocess.Popen([sys.executable, "-c", dedent(script)], stderr=subprocess.PIPE, text=True) as parent:
        daemon, temporary = parent.stderr.readline().split()
        parent.send_signal(number)
        parent.stderr.read()
    deadline = time.monotonic() + (60 if number == signal.SIGKILL else 0)
    while Path(temporary).parent.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not psutil.pid_exists(int(daemon)) and not Path(temporary).parent.exists()
