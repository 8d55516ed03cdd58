"""Builds the report for a set of corrections."""

from dryfit._report import units
from dryfit._report.document import Document, Table
from dryfit._report.views import view_of
from dryfit._results.corrections import CorrectedCard, Corrections, TimeFactors


@view_of(Corrections)
def corrections_document(result: Corrections) -> Document:
    document = Document("Corrections from your runs", warnings=result.warnings, assumptions=result.assumptions)
    names = [str(card.card.get("id")) for card in result.cards]
    corrections = [card.correction for card in result.cards]
    rows = [
        [f"Time of {part.replace('_16_bit', ', 16-bit').replace('_fp32', ', fp32').replace('_', ' ')}"]
        + [f"×{getattr(correction.time_factors, part):.2f}" for correction in corrections]
        for part in TimeFactors.model_fields
    ]
    rows.append(["Memory withheld", *(f"{correction.withheld_share:.1%}" for correction in corrections)])
    document.tables = [Table("", ["", *names], rows)]
    document.tables += [_runs(name, card) for name, card in zip(names, result.cards, strict=True) if card.timed_runs]
    document.records = [
        {"gpu": name, "runs": each.runs, **each.time_factors.model_dump(), "withheld_share": each.withheld_share}
        for name, each in zip(names, corrections, strict=True)
    ]
    flags = f"--hardware FILE.json --gpu {names[0] if len(names) == 1 else 'GPU'}"
    document.closing = [("Use it", f"Save it with -o FILE.json, and give other commands {flags}")]
    return document


def _runs(name: str, card: CorrectedCard) -> Table:
    rows = [
        [
            run.name,
            units.duration(run.measured_seconds),
            *(
                f"{seconds / run.measured_seconds - 1:+.1%}"
                for seconds in (run.predicted_seconds, run.corrected_seconds)
            ),
        ]
        for run in card.timed_runs
    ]
    caption = "The correction was fitted to these runs, so expect larger errors on others."
    return Table(f"Runs on {name}", ["Run", "Measured", "Error before", "After"], rows, caption=caption)
