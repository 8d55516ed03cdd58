"""Adds the LoRA adapters of --lora to a model, through peft."""

from typing import Any

import torch

from dryfit._base.errors import WorkloadError, suggest, summarize
from dryfit._capture.diffusion.support import usual_lora_targets
from dryfit._capture.peft_support import import_peft, time_limited_patterns
from dryfit._workload.habits.adapters import AdapterHabits
from dryfit._workload.lora_targets import ALL_LINEAR, target_modules
from dryfit._workload.workload import Workload

# The names that an expert's layers have where each expert is a module, and that people go on giving.
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


def add_lora(model: Any, workload: Workload, device: torch.device) -> list[str]:
    """Edit the model in place, and return the assumptions made."""
    peft = import_peft()
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    default = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type, [ALL_LINEAR])
    targets = target_modules(workload.lora_targets or usual_lora_targets(model) or default)
    unmatched = _unmatched(model, targets) if workload.lora_targets and isinstance(targets, list) else []
    copied = AdapterHabits.of(workload).modules_to_save
    config = peft.LoraConfig(
        r=workload.lora,
        target_modules=targets,
        lora_dropout=workload.lora_dropout or 0.0,
        modules_to_save=copied.split(",") if copied else None,
    )
    try:
        with device, time_limited_patterns():
            peft.get_peft_model(model, config)  # it edits the model in place; its wrapper would only rename modules
    except Exception as error:  # a faulty pattern raises other errors than a faulty name
        advice = "Use --lora-dropout 0, or other" if "lora_dropout" in str(error) else "Try other"
        raise WorkloadError(f"peft cannot add LoRA here ({summarize(error)}). {advice} --lora-targets.") from error
    idle = [target for target in unmatched if target in config.target_modules]  # peft takes out those that it maps
    adapted = targets if isinstance(targets, str) else ", ".join(sorted(set(targets) - set(idle)))
    dropout = f"a dropout of {workload.lora_dropout:g}" if workload.lora_dropout else "no dropout"
    notes = [f"LoRA adapts {adapted}, with {dropout}"]
    if copied:
        notes.append(f"peft trains a copy of {copied.replace(',', ', ')}, beside the frozen original")
    if config.target_parameters:
        notes.append("peft adapts stacked experts by adding to a copy of their weights in each call")
    if idle:
        reason = f"version {peft.__version__} does not map them onto this model's experts"
        notes.append(f"peft adapts nothing for {', '.join(idle)}: {reason}")
    return notes


def _unmatched(model: Any, targets: list[str]) -> list[str]:
    """Return the targets that name no module but may mean stacked experts. Refuse others, which peft would skip."""
    names = [name for name, _ in model.named_modules()]
    has_stacked_experts = any("expert" in name and weight.dim() == 3 for name, weight in model.named_parameters())
    unmatched = [target for target in targets if not any(f".{name}".endswith(f".{target}") for name in names)]
    for target in unmatched:
        if not (has_stacked_experts and target.rpartition(".")[2] in _EXPERT_LAYERS):
            nearest = suggest(target, {name.rpartition(".")[2] for name in names})
            raise WorkloadError(f"--lora-targets: the model has no module {target!r}.{nearest}")
    return unmatched
