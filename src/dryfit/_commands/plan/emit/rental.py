"""Decides how a job's machines are rented, where its results are kept, and what becomes of the machines after it."""

from typing import Literal, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.emit.clouds import CANNOT_MOUNT, CANNOT_REMOVE_ITSELF, CANNOT_STOP
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.sky_file import cloud_of
from dryfit._commands.plan.emit.weights import is_local


class Rental(NamedTuple):
    """`cloud` is None where SkyPilot does not rent the plan's machines, as with the user's own.

    The results go to a bucket that is `mounted`, or `made` by SkyPilot and mounted, or that train.py writes `direct`.
    With none, they stay on the machine's disk.
    """

    cloud: str | None
    is_spot: bool  # it then runs as a managed job, which SkyPilot restarts and removes
    bucket: Literal["mounted", "made", "direct"] | None
    ending: Literal["remove", "stop"] | None


def rental_of(job: EmittedJob) -> Rental:
    cloud, url = _cloud_of(job), job.request.bucket
    is_spot = cloud is not None and job.offer is not None and job.offer.is_spot
    if cloud and is_local(url):
        raise WorkloadError(f"--bucket {url} would be a folder on the rented machine. Give a URL, such as s3://NAME.")
    if is_spot and not job.has_own_program:
        raise WorkloadError("A trainer's own job keeps nothing when its spot machine is lost. Drop --spot, or --emit.")
    bucket: Literal["mounted", "made", "direct"] | None = None
    can_mount = cloud is not None and cloud not in CANNOT_MOUNT and job.has_own_program
    if url and not job.is_smoke_run:
        bucket = "mounted" if can_mount and url.startswith(("s3:", "gs:")) else "direct"
    elif can_mount and (is_spot or job.nodes > 1) and not job.is_smoke_run:  # neither can resume from its own disk
        bucket = "made"
    elif is_spot and not job.is_smoke_run:
        raise WorkloadError(
            f"A spot machine at {cloud} loses its disk and mounts no bucket. Add --bucket, or drop --spot."
        )
    if is_spot or cloud in CANNOT_REMOVE_ITSELF:
        return Rental(cloud, is_spot, bucket, None)
    if job.is_smoke_run or (bucket and not is_local(url)):
        return Rental(cloud, is_spot, bucket, "remove")
    return Rental(cloud, is_spot, bucket, "stop" if cloud and cloud not in CANNOT_STOP else None)


def _cloud_of(job: EmittedJob) -> str | None:
    if job.is_on_own_machine and is_local(job.request.bucket):
        return None
    return cloud_of(job.offer, job.gpus_per_node, job.nodes)
