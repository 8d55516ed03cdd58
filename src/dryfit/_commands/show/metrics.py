"""Extracts the metrics by which a result can be compared with another. In each, less is better."""

from collections import defaultdict

from dryfit._commands.bench.log_result import BenchLog, LoggedRun
from dryfit._commands.bench.result import Bench, Run
from dryfit._commands.catalog.result import Hardware
from dryfit._commands.memory.recording_result import Recording, module_samples
from dryfit._commands.memory.result import Memory
from dryfit._commands.plan.result import Plan
from dryfit._commands.profile.result import Profile
from dryfit._commands.rank.result import Ranking
from dryfit._commands.run.result import DryRun
from dryfit._commands.serve.result import Serving
from dryfit._commands.show.metric import Metric
from dryfit._commands.show.result import MemoryLog, Parts
from dryfit._commands.show.serving.metrics import bench_metrics, serving_metrics
from dryfit._commands.show.serving.result import ServeBench
from dryfit._commands.split.result import Split
from dryfit._commands.validate.result import Validation
from dryfit._commands.weights.result import Evaluation, ManifestSummary, Packed, Unpacked, Verified, WeightPlan
from dryfit._results.base import Answer
from dryfit._results.calibration import Calibration
from dryfit._results.corrections import Corrections
from dryfit._results.speed import Speed
from dryfit._runtime.noise import Quartiles


def metric_of_run(run: Run | LoggedRun) -> Metric:
    if isinstance(run, LoggedRun):
        return Metric("seconds", 1 / run.samples_per_second, is_measured=True)
    if not run.seconds:
        return Metric("seconds", None)
    low, median, high = Quartiles.of(run.seconds)
    return Metric("seconds", median / run.samples, low / median, high / median, True)


def metrics_of(result: Answer) -> dict[str, Metric]:
    match result:
        case Bench():
            rows = (run for run in result.runs if run.seconds or run.status == "out of memory")
            return {f"{run.phase} ({run.label}), a sample": metric_of_run(run) for run in rows}
        case BenchLog():
            return {f"{run.phase} ({run.label}), a sample": metric_of_run(run) for run in result.runs}
        case Serving():
            return serving_metrics(result)
        case ServeBench():
            return bench_metrics(result)
        case Speed():
            return {"time for a sample": time_for_a_sample(result)}
        case Split():
            heaviest = {"slowest stage": Metric("seconds", max(stage.seconds for stage in result.stages))}
            heaviest["fullest stage"] = Metric("bytes", max(stage.peak_bytes for stage in result.stages))
            return {"time for a sample": time_for_a_sample(result)} | heaviest
        case DryRun():
            sizes = {"peak allocated": result.peak_allocated_bytes, "peak reserved": result.peak_reserved_bytes}
            sizes["growth a step"] = result.growth_bytes_per_step
            metrics = {name: Metric("bytes", nbytes) for name, nbytes in sizes.items()}
            return metrics | {"step": Metric("seconds", result.step_seconds)}
        case Memory() | Recording():
            peaks = {"peak allocated": result.peak_allocated_bytes, "peak reserved": result.peak_reserved_bytes}
            return {
                name: Metric("bytes", peak, is_measured=isinstance(result, Recording)) for name, peak in peaks.items()
            }
        case Profile():
            return {
                "parameters": Metric("count", result.params),
                "forward FLOPs": Metric("flops", result.forward_flops),
                "backward FLOPs": Metric("flops", result.backward_flops),
                "bytes moved": Metric("bytes", result.bytes_moved),
            }
        case Plan():
            return {f"a million samples on {p.gpu}": Metric("usd", p.usd_per_million_samples) for p in result.plans}
        case Ranking():
            rates = (
                (f"{model} on {s.name}, a sample", rate) for s in result.systems for model, rate in s.throughput.items()
            )
            if result.workload is None:  # in a measured table, a blank is unknown and no failure
                return {name: Metric("seconds", 1 / rate, is_measured=True) for name, rate in rates if rate}
            return {name: Metric("seconds", 1 / rate if rate else None) for name, rate in rates}
        case MemoryLog():
            growth = {} if result.growth_bytes_per_step is None else {"growth a step": result.growth_bytes_per_step}
            sizes = {"highest sample": result.peak_allocated_bytes} | growth
            return {name: Metric("bytes", nbytes, is_measured=True) for name, nbytes in sizes.items()}
        case Parts():
            return {
                "slowest stage": Metric("seconds", max(part.seconds for part in result.parts), is_measured=True),
                "all stages": Metric("seconds", result.seconds, is_measured=True),
                "heaviest stage's FLOPs": Metric("flops", max(part.flops for part in result.parts)),
                "all stages' FLOPs": Metric("flops", result.flops),
                "largest stage's parameters": Metric("count", max(part.params for part in result.parts)),
                "all stages' parameters": Metric("count", result.params),
            }
        case WeightPlan() if result.nbytes is None:
            return {f"size in {scheme.quant}": Metric("bytes", scheme.nbytes) for scheme in result.schemes}
        case WeightPlan() | Packed() | ManifestSummary():
            largest = max((shard.nbytes for shard in result.shards), default=0)
            figures = {"size": Metric("bytes", result.nbytes), "largest shard": Metric("bytes", largest)}
            figures["shards"] = Metric("count", len(result.shards))
            if result.params:
                figures["parameters"] = Metric("count", result.params)
                figures["bits a parameter"] = Metric("number", result.bits_per_param)
            return figures
        case Verified():
            return {"size": Metric("bytes", result.nbytes), "shards": Metric("count", result.shard_count)}
        case Unpacked():
            return {"size": Metric("bytes", result.nbytes)}
        case Evaluation():
            return {
                f"{name} of {cache.name}" if len(result.caches) > 1 else name: Metric("number", loss, is_measured=True)
                for cache in result.caches
                for name, loss in (
                    ("weight error", cache.relative_rmse),
                    ("perplexity", cache.perplexity),
                    ("KL", cache.kl),
                )
                if loss is not None
            }
        case Hardware():
            return {f"an hour of {gpu.id}": Metric("usd", gpu.usd_per_gpu_hour) for gpu in result.gpus if gpu.prices}
        case Validation():
            sized = {run.name: " ".join([run.model, *run.flags]) for run in result.runs}  # which differ between cards
            return {
                f"{check.figure} of {check.name} ({sized.get(check.name)})": Metric(
                    "seconds" if check.figure == "step_seconds" else "bytes", check.measured, is_measured=True
                )
                for check in result.checks
                if check.figure != "capacity_bytes"  # of which more is better
            }
        case Corrections():
            return {
                f"{part} on {each.card.get('id')}": Metric("number", factor, is_measured=True)
                for each in result.cards
                for part, factor in each.correction.time_factors
            }
        case Calibration():
            seconds: defaultdict[str, float] = defaultdict(float)
            for probe in result.probes:
                seconds[probe.name] += probe.seconds
            return {name: Metric("seconds", total, is_measured=True) for name, total in seconds.items()}
    return {}


def highest_sample(result: Memory | Recording) -> Metric:
    """Return the peak that a log of this run would show, which samples only after modules."""
    return Metric("bytes", max(module_samples(result.timeline), default=0), is_measured=isinstance(result, Recording))


def time_for_a_sample(result: Speed | Split) -> Metric:
    seconds = result.step_seconds
    if not seconds:
        return Metric("seconds", 0.0)
    factors = ((bound or seconds) / seconds for bound in (result.step_seconds_low, result.step_seconds_high))
    return Metric("seconds", 1 / result.samples_per_second, *factors)  # type: ignore[arg-type]
