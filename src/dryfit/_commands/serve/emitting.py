"""Hands the first deployment to --emit."""

from dataclasses import replace
from pathlib import Path

from dryfit._commands.serve.answer import serving_of
from dryfit._commands.serve.findings import Findings
from dryfit._commands.serve.launch.emit import emit
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.question import Limits
from dryfit._commands.serve.result import Serving
from dryfit._commands.serve.splits import Splitting
from dryfit._serving.scheduling.load import Load


def with_emitted(serving: Serving, folder: Path, findings: Findings, source: Source) -> Serving:
    if not findings.deployments:
        return serving.model_copy(update={"warnings": ["With no deployment, --emit wrote nothing", *serving.warnings]})
    question, lead = findings.question, findings.deployments[0]
    replica = lead.replica

    def one_replica_under(load: Load) -> Serving:
        degrees = {"tensor": replica.tensor, "pipeline": replica.pipeline, "expert": replica.expert}
        pinned = replace(
            question,
            load=load,
            limits=Limits(),
            cards={replica.gpu.id: question.cards[replica.gpu.id]},
            names_card=True,
            splitting=Splitting(replica.gpus, dict(degrees)),
            settings=replica.settings,
        )
        return serving_of(Findings(pinned), source, serving.workload).model_copy(update={"data": serving.data})

    deployment, share = serving.deployments[0], lead.prediction.load
    emitted = emit(
        folder, serving, deployment, source, question.model, replica, share, lead.rental.offer, one_replica_under
    )
    return serving.model_copy(update={"emitted": emitted, "warnings": [*emitted.warnings, *serving.warnings]})
