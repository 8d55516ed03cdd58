"""models and hardware."""

from dryfit._api.find_model import builtin_models
from dryfit._hardware.gpus import GIB, builtin_gpus
from dryfit._hardware.prices import builtin_offers
from dryfit._record.catalog_result import BuiltinModel, Card, Hardware, Models, Price
from dryfit._report.catalog_report import hardware_document, models_document
from dryfit._report.output import Destination, check_destination, write_output


def models(*, output: Destination = None) -> Models:
    """Lists the models that work by name, offline."""
    check_destination(output)
    result = Models(
        models=[
            BuiltinModel(name=name, description=entry["description"], source=entry["source"])
            for name, entry in builtin_models().items()
        ]
    )
    write_output(output, result, lambda: models_document(result))
    return result


def hardware(*, output: Destination = None) -> Hardware:
    """Lists the GPUs, with their prices."""
    check_destination(output)
    cards = [
        Card(
            **gpu.model_dump(include={"id", "name", "bandwidth_gbs", "fp32_tflops", "fp16_tflops", "watts"}),
            memory_bytes=int(gpu.memory_gib * GIB),
            has_bf16=bool(gpu.bf16_tflops),
            is_verified=gpu.checked_against is not None,
            prices=[Price(**offer.model_dump(exclude={"gpu"})) for offer in builtin_offers() if offer.gpu == gpu.id],
        )
        for gpu in builtin_gpus().values()
    ]
    result = Hardware(gpus=cards)
    write_output(output, result, lambda: hardware_document(result))
    return result
