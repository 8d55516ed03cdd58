"""Says what --mode generate models, and spells out the `serve` command that models an engine instead."""

import os
import shlex

from dryfit._ir.decoder_facts import decoder_of
from dryfit._ir.trace import Trace
from dryfit._models.architectures import builtin_models
from dryfit._predict.session import ModelSession
from dryfit._workload.workload import Workload

_FIRST_SERVED_CAPABILITY = 75  # the default engine refuses older cards


def generation_notes(workload: Workload, command: str | None = None) -> list[str]:
    """Return the assumption of a generation, with the command if the report has no other place for it."""
    if workload.mode != "generate":
        return []
    note = (
        f"The figures are of the model's own generate, {'compiled' if workload.compile else 'eager'}, on a fixed batch"
    )
    return [f"{note}. For a serving engine such as vLLM: {command}" if command else note]


def serve_command(session: ModelSession, trace: Trace, set_up: Workload | None = None) -> str | None:
    """Return the command for the same requests, or None unless MODEL is a decoder that a command line can name.

    With `set_up`, it is for that GPU, and for as many users as the batch has rows.
    """
    decoder, asked, spec = decoder_of(trace), trace.workload, session.spec
    is_named = spec.kind in ("config", "factory") or (spec.kind == "trace" and _can_be_found(asked.model))
    if asked.mode != "generate" or decoder is None or decoder.is_encoder_decoder or not is_named:
        return None
    options: dict[str, object] = {"--revision": asked.revision}
    options |= {"--seq": asked.seq, "--new-tokens": asked.new_tokens}
    if set_up is not None and set_up.gpu is not None:
        gpu = session.gpu(set_up)
        if gpu.device == "cuda" and (gpu.capability or _FIRST_SERVED_CAPABILITY) >= _FIRST_SERVED_CAPABILITY:
            options |= {"--gpu": gpu.id, "--hardware": set_up.hardware}
        options["--concurrency"] = set_up.micro_batch
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    return shlex.join(["dryfit", "serve", asked.model, *words])


def _can_be_found(name: str) -> bool:
    """Whether the name that a saved trace keeps is a MODEL, and not the class of a module that Python passed."""
    return not name.isidentifier() or name.lower() in builtin_models() or os.path.exists(name)  # noqa: PTH110
