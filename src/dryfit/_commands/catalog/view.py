"""Builds the report for the lists of models and of hardware."""

from typing import TYPE_CHECKING

from dryfit._commands.catalog.result import Card, Hardware, Models
from dryfit._hardware.prices import BOUND_NOTE, dated
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table
from dryfit._report.scatter import finish_scatter
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OTHER_FORMS = (
    "MODEL may also be a Hugging Face id, a folder or config.json, torchvision:NAME, timm:NAME, file.py:factory, "
    "package.module:factory, or a saved trace."
)


@view_of(Models)
def models_document(models: Models) -> Document:
    rows = [[model.name, model.description, model.source] for model in models.models]
    table = Table("", ["Name", "Model", "From"], rows, (0, 1, 2), _OTHER_FORMS)
    return Document("Models that work offline", tables=[table], records=[row.model_dump() for row in models.models])


def _cheapest(card: Card) -> list[str]:
    if (price := card.cheapest) is None:
        return ["", "", ""]
    return [units.dollars(card.usd_per_gpu_hour), price.provider, dated(price.date, price.no_later_than)]


@view_of(Hardware)
def hardware_document(hardware: Hardware) -> Document:
    rows = [
        [
            card.id if card.is_verified else f"{card.id} *",
            f"{card.memory_bytes / 2**30:g}",
            f"{card.bandwidth_gbs:,.0f}",
            units.digits(card.fp32_tflops),
            units.digits(card.fp16_tflops) if card.fp16_tflops else "",
            "yes" if card.has_bf16 else "",
            f"{card.watts:g}",
            *_cheapest(card),
        ]
        for card in hardware.gpus
    ]
    sources = sorted({price.source for card in hardware.gpus for price in card.prices})
    caption = "" if all(card.is_verified for card in hardware.gpus) else "* Its tensor rate is unverified. "
    if sources:
        market = "spot" if any(price.is_spot for card in hardware.gpus for price in card.prices) else "on-demand"
        caption += f"Each price is the lowest {market} one. {BOUND_NOTE} Sources: {'; '.join(sources)}."
    columns = ["GPU", "GiB", "GB/s", "fp32 TFLOP/s", "fp16 TFLOP/s", "bf16", "Watts", "GPU-hour", "At", "Priced"]
    document = Document("GPUs", tables=[Table("", columns, rows, (0, 8, 9), caption)], warnings=hardware.warnings)
    document.records = [
        card.model_dump(exclude={"prices"}) | {"usd_per_gpu_hour": card.usd_per_gpu_hour} for card in hardware.gpus
    ]
    if hardware.gpus:
        document.chart = lambda axes: _draw(axes, hardware.gpus)
    return document


def _draw(axes: "Axes", cards: list[Card]) -> None:
    by_price = any(card.prices for card in cards)
    places = [card.usd_per_gpu_hour if by_price else card.bandwidth_gbs for card in cards]
    points = [(card.id, x, card.fp16_tflops or card.fp32_tflops) for card, x in zip(cards, places, strict=True) if x]
    axes.plot([x for _, x, _ in points], [y for _, _, y in points], "o", color=PALETTE[0], markersize=4)
    x_title = "US dollars a GPU-hour" if by_price else "Memory bandwidth (GB/s)"
    finish_scatter(axes, points, x_title, "Peak TFLOP/s, in 16 bits if it has them")
