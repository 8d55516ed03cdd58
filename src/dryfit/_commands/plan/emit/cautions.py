"""Words what the user must know before launching the job, the costliest first."""

from collections.abc import Iterator

from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.rental import Rental
from dryfit._commands.plan.emit.scripts import SCAN_PACKAGES, compiled_packages
from dryfit._commands.plan.emit.sky_task import cluster_name, disk_gb
from dryfit._commands.plan.emit.traced_model import predicts_next_token
from dryfit._commands.plan.emit.trainer import learning_rate, smoke_steps
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._ir.scans import kernel_packages
from dryfit._report import units

_PASSES_WORTH_SAYING = 2  # the count of tokens is rough, so a nearer miss says nothing


def cautions(job: EmittedJob, rental: Rental) -> list[str]:
    return [*_of_the_model(job), *machine_cautions(job, rental), *_of_the_data(job)]


def _of_the_model(job: EmittedJob) -> Iterator[str]:
    spec = job.request.spec
    if spec.kind != "config":
        yield "The job cannot run yet: write model() and dataset() in train.py"
        return
    if job.needs_users_code:
        yield "The job cannot run yet: write dataset() in train.py"
    if spec.checkpoint is None:
        yield "Training starts from RANDOM WEIGHTS. To fine-tune, name the weights with --checkpoint"
    if job.mesh.policy.parameters.is_sharded and not predicts_next_token(job.trace):
        yield "accelerate's FSDP fails on some models that are not decoders, such as T5; --parallel ddp is the safe way"
    if job.workload.precision == "fp16" and not job.workload.lora:
        yield "Training wholly in fp16 usually diverges; --precision amp-fp16 is the stable way"
    if (method := checkpoint_method(job.trace)) not in (None, "bitsandbytes", "fp8", "mxfp4"):
        yield f"The checkpoint is quantized with {method}. Add its library to requirements.txt"
    if packages := " ".join(by_hand for by_hand in kernel_packages(job.trace.facts) if by_hand not in SCAN_PACKAGES):
        yield f"The plan assumes kernels that the job does not install. Add to requirements.txt: {packages}"
    if compiled := compiled_packages(job):
        yield f"setup.sh may have to compile {' and '.join(compiled)}, which needs nvcc and can take an hour"


def machine_cautions(job: EmittedJob, rental: Rental) -> Iterator[str]:
    offer, name = job.offer, cluster_name(job)
    if rental.cloud is None or job.is_on_own_machine:
        if offer and not job.is_on_own_machine:
            yield f"SkyPilot cannot rent these machines at {offer.provider}. Rent them, and copy the folder there"
        if job.nodes > 1:
            yield "Run the command on each machine, with NODE_RANK and MASTER_ADDR set"
        if job.nodes > 1 and not (rental.bucket or job.is_smoke_run):
            yield (
                "Several machines can resume only from a disk that they share"
                + ", or with --bucket" * job.has_own_program
            )
        return
    if rental.ending is None and not rental.is_spot:
        if job.is_smoke_run or rental.bucket:
            yield f"A machine at {rental.cloud} cannot remove itself, and is billed until `sky down {name}`"
        else:
            way_out = ". --bucket lets it end itself" if job.has_own_program else ""
            yield f"The machine has the only copy, and is BILLED UNTIL `sky down {name}`{way_out}"
    elif rental.ending == "stop":
        yield "The machine stops at the end, and its disk holds the only copy; sky.yaml says how to fetch it"
    elif rental.bucket == "made":
        yield f"SkyPilot makes the bucket {job.id} for the results; --bucket names your own"
    if offer and offer.disk_gb and offer.disk_gb < disk_gb(job):
        yield f"The job may need {disk_gb(job)} GB of disk, and this machine has {offer.disk_gb:.0f}"


def _of_the_data(job: EmittedJob) -> Iterator[str]:
    data = job.request.data
    if job.is_smoke_run:
        yield f"With no --data, it is a smoke run: {units.plural(smoke_steps(job), 'step')} on random tokens"
    if data is None:
        return
    yield from data.warnings
    if job.steps is None:
        yield "With no --tokens or --samples, it makes one pass over the data, however long that takes"
    elif data.rough_tokens:
        passes = job.steps * job.global_batch * (job.workload.seq or 0) / data.rough_tokens
        if not 1 / _PASSES_WORTH_SAYING < passes < _PASSES_WORTH_SAYING:
            held, times = units.count(data.rough_tokens), units.digits(passes, 2)
            yield f"The data has roughly {held} tokens, so the job makes about {times} passes; --tokens sets that"
    yield f"The learning rate, {learning_rate(job):g} in trainer_args.json, is a common start and yours to set"
