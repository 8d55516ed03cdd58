"""Finds the last complete checkpoint, and copies checkpoints and the final model to the bucket.

Trainer writes to each machine's own disk. Once every process has written its part, each machine adds a marker, copies
its part to the bucket while training goes on, and copies its marker last. A checkpoint with every machine's marker is
complete, so a run that is killed at any moment leaves one to resume from.
"""

import contextlib
import os
import re
import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import accelerate
import fsspec
import transformers

FINISHED = "finished"  # written after the final model
RETRY_SECONDS = 60


class Place:
    """A folder of checkpoints, on disk or in a bucket."""

    def __init__(self, url: str, nodes: int) -> None:
        self.files, self.root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        self.markers = [f"complete-{node}" for node in range(nodes)]

    def folder(self, step: int) -> str:
        return f"{self.root}/checkpoint-{step}"

    def steps(self) -> list[int]:
        self.files.invalidate_cache()
        names = (re.search(r"/checkpoint-(\d+)/?$", name) for name in self.files.ls(self.root, detail=False))
        return sorted(int(name[1]) for name in names if name)

    def complete_steps(self) -> list[int]:
        return [
            step
            for step in self.steps()
            if all(self.files.exists(f"{self.folder(step)}/{marker}") for marker in self.markers)
        ]

    def remove(self, steps: list[int]) -> None:
        for step in steps:
            with contextlib.suppress(FileNotFoundError):  # machines that share a disk all remove it
                for marker in self.markers:  # first, or a kill could leave half of it looking complete
                    if self.files.exists(f"{self.folder(step)}/{marker}"):
                        self.files.rm_file(f"{self.folder(step)}/{marker}")
                self.files.rm(self.folder(step), recursive=True)

    def write(self, name: str, text: str = "") -> None:
        self.files.makedirs(f"{self.root}/{name}".rpartition("/")[0], exist_ok=True)
        self.files.pipe_file(f"{self.root}/{name}", f"{text}\n".encode())

    def upload(self, paths: list[Path], output: Path) -> None:
        for path in paths:
            target = f"{self.root}/{path.relative_to(output).as_posix()}"
            self.files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self.files.put_file(str(path), target)

    def download(self, step: int, target: Path) -> None:
        for name in self.files.find(self.folder(step)):
            path = target / name.removeprefix(f"{self.folder(step)}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.files.get_file(name, str(path))


class Checkpoints(transformers.TrainerCallback):
    def __init__(self, arguments: Any, job_id: str, bucket: str | None) -> None:
        self.state, self.limit = accelerate.PartialState(), arguments.save_total_limit or sys.maxsize
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", arguments.world_size))
        self.node, nodes = arguments.process_index // per_node, arguments.world_size // per_node
        self.leads_node = arguments.process_index % per_node == 0
        self.output, self.bucket_url = Path(arguments.output_dir).resolve(), bucket and f"{bucket}/{job_id}"
        self.disk = Place(str(self.output), nodes)
        self.bucket = Place(self.bucket_url, nodes) if self.bucket_url else None
        self.uploader, self.upload = ThreadPoolExecutor(1), Future()
        self.upload.set_result(None)
        if self.leads_node:
            self.claim(job_id)
        self.state.wait_for_everyone()

    def claim(self, job_id: str) -> None:
        """Refuse another job's folder, and find out now whether the bucket can be written."""
        owner = self.output / "job-id"
        if owner.exists() and owner.read_text().strip() not in (job_id, ""):
            sys.exit(f"{self.output} holds another job's results. Move them, or pass another --output_dir.")
        self.disk.write(owner.name, job_id)
        if self.bucket:
            self.bucket.write(f"node-{self.node}", job_id)

    def as_first_process_says(self, value: Any) -> Any:
        return accelerate.utils.broadcast_object_list([value])[0]

    def has_finished(self) -> bool:
        places = filter(None, (self.disk, self.bucket))
        return self.as_first_process_says(any(place.files.exists(f"{place.root}/{FINISHED}") for place in places))

    def last_complete(self) -> str | None:
        """Return the folder to resume from, fetched if need be. Later checkpoints are unfinished, and are removed."""
        on_every_disk = set.intersection(*accelerate.utils.gather_object([set(self.disk.complete_steps())]))
        in_bucket = self.bucket.complete_steps() if self.bucket and self.state.is_main_process else []
        step = self.as_first_process_says(max([*on_every_disk, *in_bucket], default=0))
        must_fetch = step > 0 and step not in on_every_disk
        if self.leads_node:
            self.disk.remove([other for other in self.disk.steps() if other > step or must_fetch])
        if self.bucket and self.state.is_main_process:
            self.bucket.remove([other for other in self.bucket.steps() if other > step])
        self.state.wait_for_everyone()
        if must_fetch and self.leads_node:
            partial = self.output / f"fetching-{self.node}"
            shutil.rmtree(partial, ignore_errors=True)
            self.bucket.download(step, partial)
            with contextlib.suppress(OSError):  # a machine that shares this disk was quicker
                partial.rename(self.disk.folder(step))
            shutil.rmtree(partial, ignore_errors=True)
        self.state.wait_for_everyone()
        if step:
            self.state.print(f"Resuming from step {step}.", flush=True)
        return self.disk.folder(step) if step else None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:  # the final model follows, at a third of the size
            control.should_save = False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.state.wait_for_everyone()
        if not self.leads_node:
            return
        marker = f"checkpoint-{state.global_step}/{self.disk.markers[self.node]}"
        self.disk.write(marker)
        self.upload.result()
        self.disk.remove(self.disk.steps()[: -self.limit])  # Trainer does this on the first machine only
        if self.bucket:
            self.upload = self.uploader.submit(self.upload_checkpoint, state.global_step, marker)

    def upload_checkpoint(self, step: int, marker: str) -> None:
        found = Path(self.disk.folder(step)).rglob("*")
        try:
            self.bucket.upload([p for p in found if p.is_file() and p.name not in self.disk.markers], self.output)
            self.bucket.write(marker)
            if self.node == 0 and (kept := self.bucket.complete_steps()[-self.limit :]):
                self.bucket.remove([other for other in self.bucket.steps() if other < kept[0]])
        except Exception as error:  # a bucket's passing fault must not end the run; the one before is still there
            print(f"WARNING: checkpoint-{step} did not reach {self.bucket_url}: {error!r}", flush=True)

    def keep_final_model(self, patience_hours: float) -> None:
        """Copy the final model to the bucket. The machine is shut down once this returns, so it keeps trying."""
        self.upload.result()
        has_model = (self.output / "trainer_state.json").exists()  # a new machine of a finished job has none
        if has_model:
            self.disk.write(FINISHED)
        deadline = time.monotonic() + 3600 * patience_hours
        while self.bucket and has_model:
            try:
                self.bucket.upload(
                    [p for p in self.output.iterdir() if p.is_file() and p.name != FINISHED], self.output
                )
                self.bucket.write(FINISHED)
                break
            except Exception as error:
                if time.monotonic() > deadline:
                    raise
                print(f"WARNING: The model is only in {self.output}. Copy it now. Retrying: {error!r}", flush=True)
                time.sleep(RETRY_SECONDS)
        print(f"The job has finished, and its model is in {self.bucket_url or self.output}.")
