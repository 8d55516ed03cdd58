"""The function behind `dryfit serve`."""

from typing import Annotated, Unpack

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.machines import offers_by_card
from dryfit._commands.plan.offer_options import Providers, VendorName
from dryfit._commands.serve import options
from dryfit._commands.serve.answer import serving_of
from dryfit._commands.serve.emitting import with_emitted
from dryfit._commands.serve.findings import Findings
from dryfit._commands.serve.launch.emit import Emit, check_folder
from dryfit._commands.serve.launch.source import source_of
from dryfit._commands.serve.lengths import request_lengths
from dryfit._commands.serve.question import Card, Limits, Question
from dryfit._commands.serve.result import Serving
from dryfit._commands.serve.splits import splitting_of
from dryfit._commands.serve.view import serving_document
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, LivePrices, Output, Prices
from dryfit._hardware.price_file import known_prices
from dryfit._predict.session import ModelSession
from dryfit._report.output import check_destinations, write_output
from dryfit._report.progress import progress
from dryfit._serving.engines import engine_of
from dryfit._serving.model.read import served_model
from dryfit._serving.replica import Settings
from dryfit._serving.scheduling.load import Load
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.option import Option
from dryfit._workload.request import given_options
from dryfit._workload.workload import Workload

_SERVE = Consumer(
    "serve",
    honours=frozenset({"mode", "gpu", "hardware"}),
    only_values={"mode": ("generate",)},
    why_not="an engine batches and runs a model in its own way",
    default_mode="generate",
)
# A saved trace or a trainer's config brings options of its own, which say nothing about how its model is served.
_FINDING_THE_MODEL = Consumer("serve", honours=PREDICTED_OPTIONS, default_mode="generate")


@command(_SERVE)
def serve(  # type: ignore[misc]  # some of its own options have the names of the workload's
    model: object,
    *,
    seq: options.Seq = None,
    new_tokens: options.NewTokens = None,
    shared_prefix: options.SharedPrefix = None,
    data: options.Data = None,
    tokenizer: options.TokenizerName = None,
    concurrency: options.Concurrency = None,
    rate: options.Rate = None,
    requests: options.Requests = None,
    seed: options.Seed = None,
    ttft: options.Ttft = None,
    tpot: options.Tpot = None,
    engine: options.EngineChoice = None,
    engine_version: options.EngineVersion = None,
    max_model_len: options.MaxModelLen = None,
    max_batched_tokens: options.MaxBatchedTokens = None,
    max_seqs: options.MaxSeqs = None,
    memory_fraction: options.MemoryFraction = None,
    precision: options.ServedPrecision = None,
    quant: options.ServedQuant = None,
    kv_dtype: options.KvDtype = None,
    gpus: options.ReplicaGpus = None,
    parallel: options.ReplicaParallel = None,
    provider: Providers = None,
    vendor: VendorName = None,
    spot: Annotated[bool, Option("Use the spot prices of --prices or --live-prices.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    emit: Emit = None,
    verbose: Annotated[bool, Option("Print every table and assumption, and not one screen.", group=OUTPUT)] = False,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Serving:
    """Find the cheapest deployments of a serving engine that bear a load within the limits on its latency.

    `gpu` with `gpus` pins one replica, which is predicted under the engine's own settings whether it meets them or not.
    """
    check_destinations(output, inputs=[model, prices, data, tokenizer, workload.get("hardware")])
    _SERVE.check(Workload(model="", mode="generate").replace(**given_options({**workload, "no_cache": None})))
    if workload.get("mode") and given_options({"mode": workload["mode"]})["mode"] != "generate":
        raise WorkloadError("serve predicts generation only. Drop --mode.")
    folder = None if emit is None else check_folder(emit)
    served_by, splitting = engine_of(engine or "vllm", engine_version), splitting_of(gpus, parallel)
    session = ModelSession(model, None, None, None, {**workload, "mode": "generate"}, _FINDING_THE_MODEL)
    check_destinations(output, inputs=session.files)
    price_list = known_prices(prices, live_prices, session.gpus, spot=spot)
    card = session.given.get("gpu")
    offers = offers_by_card(price_list.offers, session.gpus, card, provider, vendor)
    # With no limit on the wait, the smallest card would serve any number of users, by keeping them in its queue.
    without_queue = bool(concurrency and not (ttft or rate or (card and splitting.gpus)))
    limits = Limits(float(ttft) if ttft else None, float(tpot) if tpot else None, without_queue=without_queue)
    with collector_paused():
        with progress("Tracing the model"):
            served = served_model(session)
        longest_tokens = max_model_len or served.context_tokens
        lengths = request_lengths(session, longest_tokens, seq, new_tokens, data, tokenizer)
        question = Question(
            served,
            Load(lengths.lengths, shared_prefix or 0, concurrency, rate, requests, seed or 0),
            limits,
            {name: Card(session.gpus[name], of_card) for name, of_card in offers.items()},
            splitting,
            served_by,
            names_card=card is not None,
            settings=Settings(max_model_len, max_batched_tokens, max_seqs, memory_fraction),
            dtype=precision and options.DTYPES[precision],
            quant=quant,
            has_fp8_cache=None if kv_dtype in (None, "auto") else kv_dtype == "fp8",
        )
        asked = Workload(model=session.spec.name, precision=precision).replace(**session.given)
        source = source_of(session.spec, session.workload.revision)
        with progress("Searching"):
            findings = Findings(question)
            result = serving_of(findings, source, asked)
    is_corrected = any(session.gpus[name].correction for name in offers)
    unused = ["Your corrections are of PyTorch's own steps, and do not change these figures"] if is_corrected else []
    result = result.model_copy(
        update={
            "data": data and str(data),
            "warnings": [*result.warnings, *lengths.warnings, *price_list.warnings, *unused],
            "assumptions": [*lengths.assumptions, *result.assumptions],
            "verbose": verbose,
        }
    )
    if folder is not None:
        result = with_emitted(result, folder, findings, source)
    write_output(output, result, serving_document)
    return result
