"""The folder of `serve --emit`, whose scripts run against mock programs. test_emit.py gives its task to SkyPilot."""

import random
import re
import runpy

import pytest
import yaml
from launch_cases import AWKWARD, in_shell, replica_of, site_of, words_of, write_programs
from served_models import LLAMA_70B

from dryfit._commands.plan.emit.folder import write_folder
from dryfit._commands.serve.launch import scripts
from dryfit._commands.serve.launch.sky_task import sky_command, sky_yaml
from dryfit._commands.serve.launch.source import Source
from dryfit._hardware.prices import provider_offer

EIGHT_GPUS = provider_offer("lambda", "gpu_8x_h100_sxm5", "h100-sxm", 8, usd_per_hour=24, source="")
LOGGING = '#!/bin/bash\necho "${0##*/} $* ${CUDA_VISIBLE_DEVICES:-}" >>"$LOG"\n'


def written(site):
    writers = (scripts.setup_script, scripts.start_script, scripts.serve_script, scripts.bench_script)
    write_folder(site.folder, {write.__name__.replace("_script", ".sh"): write(site) for write in writers})
    return write_programs(site.folder / "bin")


def test_the_scripts_name_one_model_and_listen_to_this_machine_only(tmp_path):
    programs = written(site_of(replica_of(tensor=2), tmp_path, source=Source(AWKWARD, AWKWARD)))
    address = ["--host", "127.0.0.1", "--port", "8000"]
    assert words_of("../start.sh --seed 1", programs) == [
        "serve",
        AWKWARD,
        "--tensor-parallel-size",
        "2",
        *address,
        "--seed",
        "1",
    ]
    assert words_of("../bench.sh", programs)[:8] == ["bench", "serve", "--model", AWKWARD, *address]


def test_nothing_starts_until_the_quantized_checkpoint_is_named(tmp_path):
    site = site_of(replica_of(quant="int4"), tmp_path)
    programs = written(site)
    refused = in_shell("../start.sh", programs)
    assert refused.returncode and not refused.stdout and "int4 checkpoint" in refused.stderr
    assert words_of("../start.sh", programs, CHECKPOINT="me/awq")[:2] == ["serve", "me/awq"]
    assert yaml.safe_load(sky_yaml(site))["envs"] == {"CHECKPOINT": None} and "--env CHECKPOINT" in sky_command(site)


@pytest.mark.parametrize(
    ("engine", "release", "pin"),
    [
        ("vllm", "0.19", "vllm[bench]==0.19.*"),
        ("sglang", "0.5", "sglang==0.5.*"),
        ("trtllm", "1.1", "tensorrt-llm==1.1.*"),
    ],
)
def test_setup_installs_the_release_that_was_predicted(tmp_path, engine, release, pin):
    programs = written(site_of(replica_of(engine, release), tmp_path))
    write_programs(programs, LOGGING, ("uv", "python3", "mpirun"))
    words_of("../setup.sh", programs, LOG=str(tmp_path / "log"), HOME=str(tmp_path))
    assert f"uv pip install --python .venv {pin}" in (tmp_path / "log").read_text()


def test_each_replica_of_a_machine_gets_its_own_gpus_and_none_starts_without_a_key(tmp_path):
    programs = written(site_of(replica_of(tensor=2), tmp_path, replicas=2, offer=EIGHT_GPUS))
    log = tmp_path / "log"
    write_programs(programs, LOGGING + "exec sleep 60", ["vllm"])
    write_programs(programs, '#!/bin/bash\nuntil [ "$(wc -l <"$LOG")" = 2 ]; do sleep 0.01; done', ["curl"])
    write_programs(programs, '#!/bin/bash\ncat "$2/$4"', ["nginx"])
    for key in ("", "short", 'sixteen letters"; and more'):
        assert "Set API_KEY" in in_shell("../serve.sh", programs, API_KEY=key, LOG=str(log)).stderr
    assert not log.exists()
    log.touch()
    done = in_shell("../serve.sh", programs, API_KEY="k" * 20, LOG=str(log), CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert sorted(line.split("--host ")[1] for line in log.read_text().splitlines()) == [
        "127.0.0.1 --port 8000 4,5",
        "127.0.0.1 --port 8001 6,7",
    ]
    assert "server 127.0.0.1:8000; server 127.0.0.1:8001;" in done.stdout and f'"Bearer {"k" * 20}"' in done.stdout
    assert (
        done.returncode == 1 and "ended" in done.stderr
    )  # and the replicas with it, or their pipes would still be open


def test_a_port_is_opened_only_to_the_gateway_and_the_machines_hold_all_replicas():
    alone, many = (site_of(replica_of(tensor=4), replicas=n, model=LLAMA_70B, offer=EIGHT_GPUS) for n in (1, 5))
    task, service = yaml.safe_load(sky_yaml(alone)), yaml.safe_load(sky_yaml(many))
    assert "ports" not in task["resources"] and "service" not in task and task["secrets"] == {"HF_TOKEN": None}
    assert (service["resources"]["ports"], service["run"], service["service"]["replicas"]) == (8080, "bash serve.sh", 3)
    assert sky_command(many) == "sky serve up -n dryfit-server --secret HF_TOKEN --secret API_KEY sky.yaml"
    assert task["resources"]["disk_size"] * 1e9 > 2 * LLAMA_70B.params + 50e9


def test_nothing_is_rented_for_amd_until_an_image_is_named(tmp_path):
    line, programs = sky_command(site_of(replica_of(gpu="mi300x"))), write_programs(tmp_path, names=["sky"])
    assert not in_shell(line, programs).stdout
    assert words_of(line, programs, IMAGE="a/b:c")[-3:] == ["--image-id", "docker:a/b:c", "sky.yaml"]


def test_a_local_checkpoint_is_uploaded_and_its_path_is_in_no_command():
    task = yaml.safe_load(sky_yaml(site_of(replica_of(), source=Source(AWKWARD, AWKWARD))))
    assert task["file_mounts"] == {"~/inputs/checkpoint": AWKWARD} and "secrets" not in task
    assert task["run"] == "CHECKPOINT=$HOME/inputs/checkpoint bash start.sh"


def test_a_prompt_of_uneven_lengths_has_its_tokens_though_encoding_again_merges_some(tmp_path):
    class Merging:
        """It writes a token as its digit, and reads 11 as one token."""

        def decode(self, ids):
            return "".join(map(str, ids))

        def encode(self, text, add_special_tokens):
            return [int(token) for token in re.findall("11|.", text)]

    (tmp_path / "program.py").write_text(scripts.template("make_requests.py"))
    text_of = runpy.run_path(str(tmp_path / "program.py"))["text_of"]
    random.seed(0)
    text = text_of(Merging(), [0, 1, 2], [2, 0, 2], 200)
    assert text.startswith("202") and len(text) > 200 and len(Merging().encode(text, False)) == 200
