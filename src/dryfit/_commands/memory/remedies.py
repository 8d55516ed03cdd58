"""Finds changes that would make a workload fit, alone and combined. Each is predicted in full."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

from dryfit._base.errors import DryfitError
from dryfit._commands.memory.result import Memory, Remedy
from dryfit._commands.memory.savings import EXPANDABLE, Harm, savings_for
from dryfit._estimate.memory import Footprint
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._predict.predictor import SEARCHED_COUNTS, SPARE_MEMORY, Predictor
from dryfit._predict.session import ModelSession
from dryfit._results.config_edit import ConfigEdit
from dryfit._trainer_configs.requests import global_batch_of
from dryfit._trainer_configs.writing.rewriter import rewriter_for
from dryfit._workload.mesh import resolved
from dryfit._workload.sharded_precision import as_resharded
from dryfit._workload.trainer_support import objections
from dryfit._workload.workload import OPTIONS, Workload, flag_words

_LEAST_SAVING = 0.005
_EXPANDABLE_FLAG, _EXPANDABLE_VARIABLE = "--expandable-segments", "PYTORCH_ALLOC_CONF=expandable_segments:True"
# What is added to all the harmless savings if those are not enough. Of each group, the first that fits is offered.
_ADDITIONS = (
    (("activation offload",), ("offload",), ("offload", "activation offload")),
    (("optimizer",),),
    (("quant",), ("lora",)),
    (("seq",),),
)
_LAST_RESORT = ("quant", "lora", "offload", "activation offload", "seq")

Levels = Mapping[str, int]  # how many steps of each saving are taken


class _Trial(NamedTuple):
    workload: Workload
    expandable: bool
    harm: Harm
    edits: list[ConfigEdit]
    footprint: Footprint

    @property
    def has_room(self) -> bool:
        """Whether it fits with as much to spare as `plan` leaves, since the prediction may be a little low."""
        return self.footprint.peak_reserved_bytes <= (1 - SPARE_MEMORY) * self.footprint.capacity_bytes


def remedies_for(memory: Memory, session: ModelSession, steps: int | None) -> list[Remedy]:
    """Return the remedies that help. Those that add GPUs come last.

    With a trainer, those that fit come first, by their harm and then by their speed. A plain loop's are in the order
    of their reserved peaks.
    """
    warnings = list(session.warnings)
    search = _Search(memory, session, steps)
    trials = {(trial.workload, trial.expandable): trial for trial in search.trials()}.values()
    most_reserved_bytes = (1 - _LEAST_SAVING) * memory.peak_reserved_bytes
    helpful = [t for t in trials if t.footprint.fits or t.footprint.peak_reserved_bytes <= most_reserved_bytes]
    found = [(trial, search.remedy(trial)) for trial in helpful]
    session.warnings[:] = warnings  # what was only tried is not the user's concern

    def order(trial: _Trial, remedy: Remedy) -> tuple[float, ...]:
        if memory.workload.trainer == "plain":
            return remedy.adds_gpus, remedy.peak_reserved_bytes
        if not remedy.fits:
            return True, remedy.adds_gpus, remedy.peak_reserved_bytes
        return False, remedy.adds_gpus, not trial.has_room, max(trial.harm, Harm.TIME), -(remedy.relative_speed or 0)

    return [remedy for _, remedy in sorted(found, key=lambda pair: order(*pair))]


class _FoldingPredictor(Predictor):
    """Every saving treats identical blocks alike, so a fold that is exact as asked is so with them too."""

    def _folds_exactly(self, workload: Workload) -> bool:
        return super()._folds_exactly(self.session.longest_batch(self.session.workload))


class _Search:
    def __init__(self, memory: Memory, session: ModelSession, steps: int | None) -> None:
        self._memory, self._asked, self._steps = memory, memory.workload, steps
        self._predictor = _FoldingPredictor(session)
        self._rewriter = rewriter_for(session.config, session.base, memory.workload)
        is_quantized = bool(checkpoint_method(session.trace(session.workload)))
        model_type = session.spec.content.get("model_type") if session.spec.kind == "config" else None
        found = savings_for(self._asked, session.gpu(self._asked), model_type, is_quantized=is_quantized)
        self._savings = {saving.name: saving for saving in found}
        self._footprint = cache(self._predicted_footprint)

    def trials(self) -> Iterator[_Trial]:
        """A plain loop gets each saving alone, and more only if need be. A trainer gets the least that is enough."""
        if self._asked.trainer == "plain":
            yield from (singles := self._singles())
            if any(trial.footprint.fits and trial.harm <= Harm.TIME for trial in singles):
                return
        elif self._trial(self._harmless) is None:
            yield from self._singles()
        harmless = self._harmless
        found = list(self._least_of(harmless))
        if found:  # the one that needs no library
            found += self._least_of(self._at_most("batch"))
        else:
            yield from filter(None, [self._trial(harmless)])
        for group in () if any(trial.has_room for trial in found) else _ADDITIONS:
            found += islice((trial for names in group for trial in self._with_all_harmless(*names)), 1)
        if not found:
            found += self._with_all_harmless(*_LAST_RESORT)
        if not any(trial.harm < Harm.SHORTER_SAMPLES for trial in found):
            found += self._with_all_harmless("gpus")
        yield from found

    def remedy(self, trial: _Trial) -> Remedy:
        footprint, adds_expandable = trial.footprint, trial.expandable and not self._memory.expandable_segments
        more_gpus = [f"{trial.workload.gpus} GPUs"] if trial.workload.gpus > self._asked.gpus else []
        if self._rewriter:
            parts = [*more_gpus, *(edit.text for edit in trial.edits), *[_EXPANDABLE_VARIABLE] * adds_expandable]
        else:
            parts = [" ".join([*self._changed_flags(trial.workload), *[_EXPANDABLE_FLAG] * adds_expandable])]
            parts += ["no --keep-grads"] * (self._asked.keep_grads and not trial.workload.keep_grads)
        always = (*SEARCHED_COUNTS, *self._changed_options(trial.workload)) if self._asked.trainer != "plain" else ()
        has_other_batch = self._asked.trainer != "plain" and global_batch_of(trial.workload) != global_batch_of(
            self._asked
        )
        return Remedy(
            change="; ".join(parts) if self._rewriter else ", ".join(filter(None, parts)),
            flags=self._predictor.session.flags(trial.workload, always) + [_EXPANDABLE_FLAG] * trial.expandable,
            peak_allocated_bytes=footprint.peak_allocated_bytes,
            peak_reserved_bytes=footprint.peak_reserved_bytes,
            saved_bytes=self._memory.peak_allocated_bytes - footprint.peak_allocated_bytes,
            fits=footprint.fits,
            changes_result=trial.harm.changes_result or has_other_batch,
            adds_gpus=bool(more_gpus),
            edits=trial.edits,
            host_bytes=self._predictor.host_bytes(trial.workload) if trial.workload.offload else 0,
            relative_speed=self._relative_speed(trial),
        )

    def _changed_options(self, changed: Workload) -> list[str]:
        """Return the options that were given a value, without those that only repeat another."""
        repeating = {"microbatches", *(["chunked_loss"] if changed.loss_kernel else [])}
        values = {name: getattr(changed, name) for name in OPTIONS if name not in repeating}
        return [name for name, value in values.items() if value and value != getattr(self._asked, name)]

    def _changed_flags(self, changed: Workload) -> Iterator[str]:
        new_habits = tuple(text for text in changed.habit if text not in self._asked.habit)
        for name in self._changed_options(changed):
            yield from flag_words(name, new_habits if name == "habit" else getattr(changed, name))

    def _relative_speed(self, trial: _Trial) -> float | None:
        """A plain loop's remedies are timed only if they offload, which can cost most of the speed."""
        if not trial.footprint.fits or (self._asked.trainer == "plain" and not trial.workload.offload):
            return None
        with suppress(DryfitError):  # a GPU of the user's own may state no speeds
            return self._predictor.speed(trial.workload).samples_per_second / self._samples_per_second
        return None

    @cached_property
    def _samples_per_second(self) -> float:
        return self._predictor.speed(self._asked).samples_per_second

    def _at_most(self, *names: str) -> dict[str, int]:
        return {name: len(self._savings[name].steps) for name in names if name in self._savings}

    @property
    def _harmless(self) -> dict[str, int]:
        return self._at_most(*(name for name, saving in self._savings.items() if saving.harm <= Harm.TIME))

    def _singles(self) -> list[_Trial]:
        """Return what each saving's first step does alone. One that fails on this model or trace is dropped."""
        found, as_asked = [], self._applied({})
        for name, saving in list(self._savings.items()):
            levels = [{name: level + 1} for level in range(len(saving.steps))]
            applying = [level for level in levels if self._applied(level) != as_asked]
            trials = list(filter(None, map(self._trial, applying if name == "lora" else applying[:1])))
            if applying and not trials:
                del self._savings[name]
            found += trials
        return found

    def _with_all_harmless(self, *names: str) -> Iterator[_Trial]:
        """What costs nothing stays in, which saves the predictions that would show whether it is needed."""
        return self._least_of(self._harmless | self._at_most(*names), least_harm=Harm.TIME)

    def _least_of(self, levels: Levels, least_harm: Harm = Harm.NONE) -> Iterator[_Trial]:
        """If these savings fit together, yield the least of them that still does. The most harmful go first."""
        strongest = self._trial(levels)
        if strongest is None or not strongest.footprint.fits:
            return
        kept = dict(levels)
        doubtful = (name for name in kept if self._savings[name].harm >= least_harm)
        for name in sorted(doubtful, key=lambda name: self._savings[name].harm)[::-1]:

            def suffices(level: int, name: str = name) -> bool:
                trial = self._trial(kept | {name: level})
                return trial is not None and (trial.has_room if strongest.has_room else trial.footprint.fits)

            kept[name] = 0 if suffices(0) else bisect_left(range(kept[name]), True, lo=1, key=suffices)
        yield from filter(None, [self._trial(kept)])

    def _applied(self, levels: Levels) -> tuple[Workload, bool, Harm]:
        """Take each saving's strongest step, up to its level, that changes something and that the trainer can run."""
        workload, expandable, harm = self._asked, self._memory.expandable_segments, Harm.NONE
        for name, saving in self._savings.items():
            for step in reversed(saving.steps[: levels.get(name, 0)]):
                fields = dict(step(workload))
                expandable |= fields.pop(EXPANDABLE, False)
                with suppress(DryfitError):
                    changed = resolved(workload.replace(**fields))
                    if changed != workload and self._is_offered(changed):
                        workload, harm = changed, max(harm, saving.harm)
                        break
        return workload, expandable, harm

    def _is_offered(self, changed: Workload) -> bool:
        is_runnable = set(objections(self._asked)).issuperset(objections(changed))
        return is_runnable and (self._rewriter is None or self._rewriter.rewritten(changed) is not None)

    def _trial(self, levels: Levels) -> _Trial | None:
        workload, expandable, harm = self._applied(levels)
        edits: list[ConfigEdit] = []
        if self._rewriter and (rewritten := self._rewriter.rewritten(workload)):
            workload, edits = rewritten.workload, rewritten.edits  # with all that the edits bring with them
        else:
            workload = as_resharded(self._asked, workload)
        footprint = self._footprint(workload, expandable)
        return footprint and _Trial(workload, expandable, harm, edits, footprint)

    def _predicted_footprint(self, workload: Workload, expandable: bool) -> Footprint | None:
        if (workload, expandable) == (self._asked, self._memory.expandable_segments):
            known = self._memory
            return Footprint(known.peak_allocated_bytes, known.peak_reserved_bytes, False, known.capacity_bytes or 0)
        try:
            return self._predictor.prediction(workload).footprint(self._steps, expandable=expandable)
        except DryfitError:  # it does not apply to this model, or a saved trace cannot change that way
            return None
