"""The function behind `dryfit rank`."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Unpack

from pydantic import BeforeValidator, Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import DryfitError, WorkloadError, suggest
from dryfit._base.text_file import read_text
from dryfit._commands.rank import (
    ranking,
    view,  # noqa: F401  (importing registers the layout)
)
from dryfit._commands.rank.result import Ranking, SortKey, System, overall
from dryfit._commands.rank.systems import RankedModel, cheapest_offer, predicted_system
from dryfit._commands.rank.throughput_table import check_table_destination, parse_systems, write_systems
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, LivePrices, Output, Prices
from dryfit._hardware.gpus import find_gpu
from dryfit._hardware.price_file import PriceFiles, known_prices
from dryfit._hardware.prices import age_warnings
from dryfit._ir.trace import Trace
from dryfit._lengths.distribution import Distribution
from dryfit._predict.generation_note import generation_notes, serve_command
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import Loss, ModelSession
from dryfit._predict.uneven import is_uneven
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._report.progress import progress
from dryfit._tables.numbers import MAX_NUMBER
from dryfit._trainer_configs.requests import kept_in_ranking
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import Option, flag
from dryfit._workload.request import given_options
from dryfit._workload.workload import MAX_GPUS

_COUNTS = (1, 2, 4, 8)
_FIGURES = ("throughput", "per_dollar", "per_watt")
_RANK = Consumer("rank", honours=PREDICTED_OPTIONS, chooses_gpus=True)
_Underscored = BeforeValidator(lambda value: value.replace("-", "_") if isinstance(value, str) else value)


class _Selection(NamedTuple):
    """Which systems to list, and in what order."""

    by: SortKey = "throughput"
    max_gpus: int | None = None
    max_watts: float | None = None
    max_price: float | None = None

    def admits(self, system: System, by_purchase: bool) -> bool:
        """Return whether a system is within every limit. A system whose figure is unknown fails that limit."""
        figures = (system.gpus, system.watts, ranking.cost_of(system, by_purchase))
        limits = (self.max_gpus, self.max_watts, self.max_price)
        return all(limit is None or (x is not None and x <= limit) for x, limit in zip(figures, limits, strict=True))


@command(_RANK)
def rank(
    *models: object,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    table: Annotated[str | os.PathLike[str] | None, Option("Rank measured systems instead.", metavar="FILE")] = None,
    by: Annotated[SortKey, _Underscored, Option("The order of the rows.")] = "throughput",
    baseline: Annotated[str | None, Option("The system to compare with.", default="the slowest")] = None,
    max_gpus: Annotated[int | None, Field(ge=1, le=MAX_GPUS), Option("Leave out larger systems.")] = None,
    max_watts: Annotated[
        float | None, Field(gt=0, le=MAX_NUMBER), Option("Leave out systems that draw more.", metavar="WATTS")
    ] = None,
    max_price: Annotated[
        float | None,
        Field(gt=0, le=MAX_NUMBER),
        Option("Leave out systems that cost more an hour, or in a table to buy.", metavar="USD"),
    ] = None,
    pareto: Annotated[bool, Option("Keep only the Pareto front.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    export_table: Annotated[Destination, Option("Write what --table reads.", metavar="FILE", group=OUTPUT)] = None,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Ranking:
    """Ranks systems of 1 to 8 GPUs for these models, or ranks a `table` of measured systems.

    `gpu` takes several cards with commas. With a table, the models name the columns to keep.
    """
    selection = _Selection(by, max_gpus, max_watts, max_price)
    check_destinations(output, export_table, inputs=[*models, table, prices, workload.get("hardware")])
    check_table_destination(export_table)
    names = [m for model in models for m in (model if isinstance(model, list | tuple) else [model])]
    given = given_options({**workload, "no_cache": None})
    if table is not None:
        if given or prices or live_prices:
            raise WorkloadError(f"A table is measured already, so {flag(next(iter(given), 'prices'))} cannot apply.")
        result = _measured_ranking(table, read_text(table), list(map(str, names)), selection)
    elif names:
        options = given | {"gpu": None, "no_cache": workload.get("no_cache")}
        sessions = [ModelSession(name, args, kwargs, loss, options, _RANK) for name in names]
        check_destinations(output, export_table, inputs=[session.files for session in sessions])
        result = _predicted_ranking(sessions, given, selection, baseline, prices, live_prices)
    else:
        raise WorkloadError("There is nothing to rank. Name a model, or give --table FILE.")

    result = _compared_and_sorted(
        result, selection, baseline if table is not None else result.baseline, given.get("gpus")
    )
    result = result.model_copy(update={"systems": [s for s in result.systems if s.pareto or not pareto]})
    write_output(output, result)
    if export_table is not None:
        write_systems(export_table, result.systems)
    return result


def ranking_of_table(path: object, text: str) -> Ranking:
    """Rank the systems in a table's text by throughput, with no limits."""
    return _compared_and_sorted(_measured_ranking(path, text, [], _Selection()), _Selection())


def _compared_and_sorted(
    result: Ranking, selection: _Selection, baseline: str | None = None, gpus: int | None = None
) -> Ranking:
    """Add the ratios to the baseline, drop the systems outside the selection, and sort the rest."""
    by_purchase = result.workload is None
    reference = ranking.find_system(baseline, result.systems) if baseline else _slowest(result.systems)
    systems = ranking.with_ratios(result.systems, reference, by_purchase)
    # With a count of GPUs, single cards and the baseline were predicted only to compare with.
    wanted = (system for system in systems if gpus in (None, system.gpus) and selection.admits(system, by_purchase))
    return result.model_copy(
        update={
            "systems": ranking.ranked(wanted, selection.by, by_purchase),
            "baseline": reference.name if reference else None,
            "warnings": result.warnings + (ranking.slower_than_fewer(result.systems) if by_purchase else []),
        }
    )


def _slowest(systems: list[System]) -> System | None:
    """Return the slowest system that runs every model, which is the default baseline."""
    complete = [system for system in systems if overall(system.throughput)]
    return min(complete, key=lambda system: overall(system.throughput), default=None)


def _measured_ranking(table: object, text: str, models: list[str], selection: _Selection) -> Ranking:
    """Read a table of measured systems into an unsorted ranking. `models` names the columns to keep, or is empty."""
    systems, warnings = parse_systems(table, text)
    columns = list(systems[0].throughput)
    for model in models:
        if model not in columns:
            raise DryfitError(f"{table} has no column {model!r}.{suggest(model, columns)} It has {', '.join(columns)}.")
    models = models or columns
    return Ranking(
        workload=None,
        assumptions=["Figures for a dollar go by the purchase price"],
        warnings=warnings,
        basis=dict.fromkeys(_FIGURES, "measured"),
        models=models,
        by=selection.by,
        baseline=None,
        systems=[s.model_copy(update={"throughput": {m: s.throughput[m] for m in models}}) for s in systems],
    )


def _predicted_ranking(
    sessions: Sequence[ModelSession],
    given: Mapping[str, Any],
    selection: _Selection,
    baseline: str | None,
    prices: PriceFiles,
    live_prices: bool,
) -> Ranking:
    """Predict every model on every GPU and count of GPUs, and return an unsorted ranking."""
    for session in sessions:
        session.pinned |= kept_in_ranking(session.config, session.workload)
    gpus = mesh_of(sessions[0].workload).gpus
    if given.keys() & {"gpus", "parallel"} and gpus > (selection.max_gpus or gpus):
        raise WorkloadError(f"The workload takes {gpus} GPUs, and --max-gpus is {selection.max_gpus}. Make them agree.")
    known = sessions[0].gpus
    cards = [find_gpu(name.strip(), known) for name in given["gpu"].split(",")] if "gpu" in given else known.values()
    price_list = known_prices(prices, live_prices, known)
    ranked_models: dict[str, RankedModel] = {}
    references = [session.reference_trace(folded=True) for session in sessions]
    for session, reference in zip(sessions, references, strict=True):
        main = session.config and session.config.main
        name = main.label if main and len(sessions) > 1 and not session.workload.config else session.workload.model
        name += f" ({len(ranked_models) + 1})" if name in ranked_models else ""
        ranked_models[name] = RankedModel(reference.workload, session.pinned, Predictor(session))

    counts = {1, given["gpus"]} if "gpus" in given else {n for n in _COUNTS if n <= (selection.max_gpus or n)}
    wanted = {(gpu.id, count): None for gpu in cards for count in sorted(counts)}
    if baseline:
        count, _, card = baseline.partition("x ") if baseline.partition("x ")[0].isdecimal() else ("1", "", baseline)
        gpu_id = find_gpu(card.strip(), known).id
        wanted[gpu_id, max(int(count), 1)] = None
        baseline = gpu_id if int(count) <= 1 else f"{int(count)}x {gpu_id}"
    systems = []
    with collector_paused(), progress("Predicting", len(wanted)) as advance:
        for gpu_id, gpus in wanted:
            systems.append(predicted_system(known[gpu_id], gpus, ranked_models, price_list.offers))
            advance(1)
    offers_used = filter(None, (cheapest_offer(price_list.offers, *system) for system in wanted))
    lengths = [each.batches(each.workload).distribution for each in sessions if is_uneven(each.workload)]
    sources: list[ModelSession | Distribution | Trace] = [*sessions, *lengths, *references]
    warnings = [note for source in sources for note in source.warnings]
    chosen = [] if "batch" in sessions[0].pinned else ["Each system runs the largest power-of-two batch that suits it"]
    return Ranking(
        workload=references[0].workload,
        assumptions=[
            *{note: None for source in sources for note in source.assumptions},
            *chosen,
            *generation_notes(references[0].workload, serve_command(sessions[0], references[0])),
            "Rental prices are on demand; purchase prices are from about 2021",
        ],
        warnings=[*dict.fromkeys(warnings), *price_list.warnings, *age_warnings(offers_used)],
        basis=dict.fromkeys(_FIGURES, "predicted"),
        models=list(ranked_models),
        by=selection.by,
        baseline=baseline,
        systems=systems,
    )
