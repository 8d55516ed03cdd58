"""Writes the folder of a job that a trainer runs from its own config."""

import difflib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.emit.cautions import machine_cautions
from dryfit._commands.plan.emit.config_inputs import local_inputs
from dryfit._commands.plan.emit.config_launch import TRAINER_PACKAGES, config_launch_script, config_requirements
from dryfit._commands.plan.emit.config_request import data_in_config, model_in_config
from dryfit._commands.plan.emit.folder import in_folder, write_folder
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.rental import rental_of
from dryfit._commands.plan.emit.scripts import setup_script
from dryfit._commands.plan.emit.sky_task import sky_command, sky_yaml
from dryfit._commands.plan.emit.traced_model import lora_targets
from dryfit._commands.plan.emit.trainer import learning_rate
from dryfit._commands.plan.result import Emitted
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import ModelSession
from dryfit._predict.uneven import is_uneven
from dryfit._report import units
from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile
from dryfit._trainer_configs.loading import checkpoint_dtype
from dryfit._trainer_configs.named_paths import local_data
from dryfit._trainer_configs.writing.new_config import NO_DATA, Start, data_set_list, new_config
from dryfit._trainer_configs.writing.rewriter import Rewriter, Rewritten, filled_in
from dryfit._trainer_configs.writing.texts import edited_text

_OWN_FILES = ("launch.sh", "sky.yaml", "setup.sh", "requirements.txt", "changes.diff", "dataset_info.json", "output")
_USUAL_OUTPUTS = {"axolotl": "model-out", "torchtitan": "outputs"}
_NOTABLE_SHARE = 0.02


def emit_config(job: EmittedJob, session: ModelSession) -> Emitted:
    """Write the user's config with the plan's changes, or a new one, and what launches it."""
    users = session.config if session.config and session.config.main else None
    config = users or _new_config(job, session)
    inputs = local_inputs(config)
    if users is None and (data := data_in_config(job.workload)).builder:  # LLaMA-Factory's is named in another file
        inputs.found[data.source] = Path(data.source)
    if job.workload.lora and not job.workload.lora_targets and config.trainer == "axolotl":  # which has no default
        job = job._replace(workload=job.workload.replace(lora_targets=lora_targets(job.trace)))
    rewriter = Rewriter(config, filled_in(session.base, job.trace.workload), is_new=users is None)
    rewritten = rewriter.rewrite(job.workload, beside=[*_OWN_FILES, *inputs.links])
    differences = list(_differences(job, session, rewritten))
    texts = [(file, edited_text(file, rewritten.raw_edits)) for file in rewritten.config.files]
    diff = "".join(_diff(file, text, rewritten, job) for file, text in texts) if users else ""
    job = job._replace(output=_output_folder(config))
    rental = rental_of(job)
    written = {
        **{rewritten.places[file.kind]: _with_its_line_ends(file, text) for file, text in texts},
        **({"changes.diff": diff} if diff else {}),
        "launch.sh": config_launch_script(job, rewritten.places),
        "sky.yaml": sky_yaml(job, rental, inputs.uploads),
        "setup.sh": setup_script(job),
        "requirements.txt": config_requirements(job),
        ".skyignore": "".join(f"/{name}\n" for name in (".venv", *inputs.links)),
    }
    if users is None and config.trainer == "llamafactory":
        listed = data_set_list(job.workload, data_in_config(job.workload))
        written["dataset_info.json"] = json.dumps(listed, indent=2) + "\n"
    write_folder(job.request.folder, written, inputs.links)
    is_rented = bool(rental.cloud) and not job.is_on_own_machine
    return Emitted(
        folder=str(job.request.folder),
        files=list(written),
        command=in_folder(job.request.folder, sky_command(job, rental) if is_rented else "sh launch.sh"),
        warnings=[
            *(f"The job runs in its folder, and so cannot find {name}. Make it absolute" for name in inputs.lost),
            *differences,
            *(_of_the_users_config(job, config) if users else _of_a_new_config(job)),
            *machine_cautions(job, rental),
            *session.warnings,  # a key that is not modelled weighs more than these reminders
            *_of_the_trainer(job, config, is_rented=is_rented),
        ],
        diff=diff,
    )


def _new_config(job: EmittedJob, session: ModelSession) -> TrainerConfig:
    spec, workload = job.request.spec, job.workload
    start = Start(model_in_config(spec, workload), data_in_config(workload), learning_rate(job), job.steps)
    return new_config(workload, start, session.config.files if session.config else (), checkpoint_dtype(spec))


def _differences(job: EmittedJob, session: ModelSession, rewritten: Rewritten) -> Iterator[str]:
    """Predict the files as they read back, since a key may bring more with it than the search has changed."""
    if rewritten.workload == job.workload:
        return
    footprint = Predictor(session).prediction(rewritten.workload).footprint()
    needed, planned = footprint.peak_reserved_bytes, job.set_up.peak_reserved_bytes
    difference = f"As written, the trainer runs {rewritten.workload.precision} and needs {units.size(needed)}"
    if not footprint.fits:
        raise WorkloadError(
            f"{difference}, which does not fit. Plan again with --precision {rewritten.workload.precision}."
        )
    has_other_weights = rewritten.workload.dtypes.master != job.workload.dtypes.master
    if abs(needed - planned) > _NOTABLE_SHARE * planned or has_other_weights:
        yield f"{difference}, against the plan's {units.size(planned)}. That fits too"
    if rewritten.workload.packing and not job.workload.packing and is_uneven(job.workload):
        yield "This trainer packs its rows, and the plan's time is for padded ones. Plan with --packing"


def _diff(file: ConfigFile, text: str, rewritten: Rewritten, job: EmittedJob) -> str:
    old, new = (file.label if file.text else "/dev/null"), str(job.request.folder / rewritten.places[file.kind])
    lines = difflib.unified_diff(file.text.splitlines(), text.splitlines(), old, new, n=0, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _with_its_line_ends(file: ConfigFile, text: str) -> str:
    """The reader has made them Unix's."""
    with suppress(OSError):
        if file.text and file.path.is_file() and b"\r\n" in file.path.read_bytes():
            return text.replace("\n", "\r\n")
    return text


def _output_folder(config: TrainerConfig) -> str:
    assert config.main is not None
    keys = config.main.keys
    stated = keys["job"].get("dump_folder") if isinstance(keys.get("job"), dict) else keys.get("output_dir")
    return str(stated or _USUAL_OUTPUTS.get(config.trainer, "trainer_output"))


def _of_a_new_config(job: EmittedJob) -> Iterator[str]:
    trainer = job.workload.trainer
    if trainer == "torchtitan":
        yield "Training starts from RANDOM WEIGHTS. Put the model's tokenizer into the job's folder `tokenizer`"
        yield "torchtitan reads C4, or a folder of like rows with a `text` column"
    elif job.workload.data is None:
        yield f"The job cannot run yet: put your data in the place of {NO_DATA}, or plan again with --data"
    if job.workload.objective == "grpo":
        yield "GRPO needs a reward function, which is yours to add to the config"
    if trainer == "llamafactory":
        yield "The config names no template, so LLaMA-Factory derives one from the tokenizer. Set it if it has one"
    yield f"The learning rate, {learning_rate(job):g}, is a common start and yours to set"


def _of_the_users_config(job: EmittedJob, config: TrainerConfig) -> Iterator[str]:
    data, own = job.workload.data, local_data(config)
    if data and data not in config.data_sets and not (own and own.resolve() == Path(data).resolve()):
        yield f"{data} gave the lengths, and the config still trains on the data that it names"


def _of_the_trainer(job: EmittedJob, config: TrainerConfig, *, is_rented: bool) -> Iterator[str]:
    assert config.main is not None
    if config.trainer == "transformers":
        yield "Set TRAIN_SCRIPT to the script that reads this config, such as transformers' run_clm.py"
    if config.trainer == "trl" and config.main.text:
        yield f"launch.sh starts TRL's own {job.workload.objective} script. If yours is another, name it there"
    if job.steps and config.main.text:
        yield f"The hours are for {units.plural(job.steps, 'step')}; the config's own epochs or steps are as they were"
    if is_rented:
        package = TRAINER_PACKAGES[config.trainer]
        yield f"setup.sh installs {package}. Add to requirements.txt what else the config needs, such as flash-attn"
