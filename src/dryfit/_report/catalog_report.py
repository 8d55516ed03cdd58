"""The layout of the lists of models and of hardware."""

from dryfit._record.catalog_result import Card, Hardware, Models
from dryfit._report import units
from dryfit._report.document import Document, Table

_OTHER_FORMS = (
    "MODEL may also be a Hugging Face id, a folder or config.json, torchvision:NAME, timm:NAME, file.py:factory, "
    "package.module:factory, or a saved trace."
)


def models_document(models: Models) -> Document:
    rows = [[model.name, model.description, model.source] for model in models.models]
    table = Table("", ["Name", "Model", "From"], rows, (0, 1, 2), _OTHER_FORMS)
    return Document("Models that work offline", tables=[table], records=[row.model_dump() for row in models.models])


def _cheapest(card: Card) -> list[str]:
    price = min(card.prices, key=lambda price: price.usd_per_hour / price.gpus, default=None)
    return [units.dollars(price.usd_per_hour / price.gpus), price.provider] if price else ["", ""]


def hardware_document(hardware: Hardware) -> Document:
    rows = [
        [
            card.id + " *" * (not card.is_verified),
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
    caption = f"* Its tensor rate is unverified. Prices are the lowest on demand, and indicative: {'; '.join(sources)}."
    columns = ["GPU", "GiB", "GB/s", "fp32 TFLOP/s", "fp16 TFLOP/s", "bf16", "Watts", "GPU-hour", "At"]
    records = [card.model_dump(exclude={"prices"}) for card in hardware.gpus]
    return Document(
        "GPUs", tables=[Table("", columns, rows, (0, 8), caption)], warnings=hardware.warnings, records=records
    )
