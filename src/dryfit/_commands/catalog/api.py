"""The functions `models` and `hardware`."""

import os
from collections.abc import Iterable
from typing import Annotated

from dryfit._commands.catalog import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.catalog.result import BuiltinModel, Card, Hardware, Models, Price
from dryfit._console.command import command
from dryfit._console.shared_options import LivePrices, Output, Prices
from dryfit._hardware.gpus import GIB, Gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._hardware.price_file import PriceList, known_prices
from dryfit._hardware.prices import age_warnings
from dryfit._models.architectures import builtin_models
from dryfit._report.output import check_destinations, write_output
from dryfit._results.calibration import LOCAL
from dryfit._workload.option import Option
from dryfit._workload.workload import OPTIONS


@command()
def models(*, output: Output = None) -> Models:
    """List the built-in models, which work offline."""
    check_destinations(output)
    result = Models(
        models=[
            BuiltinModel(name=name, description=entry["description"], source=entry["source"])
            for name, entry in builtin_models().items()
        ]
    )
    write_output(output, result)
    return result


@command()
def hardware(
    *,
    hardware: Annotated[str | os.PathLike[str] | None, Option(OPTIONS["hardware"].option.help, metavar="FILE")] = None,
    prices: Prices = None,
    live_prices: LivePrices = False,
    spot: Annotated[bool, Option("List spot prices, from --prices or --live-prices.")] = False,
    output: Output = None,
) -> Hardware:
    """List the GPUs and their prices."""
    check_destinations(output, inputs=[hardware, prices])
    gpus = known_gpus(None if hardware is None else os.fspath(hardware), [LOCAL])
    result = hardware_of(gpus.values(), known_prices(prices, live_prices, gpus, spot))
    write_output(output, result)
    return result


def hardware_of(gpus: Iterable[Gpu], price_list: PriceList) -> Hardware:
    cards = [
        Card(
            **gpu.model_dump(include={"id", "name", "bandwidth_gbs", "fp32_tflops", "fp16_tflops", "watts"}),
            memory_bytes=int(gpu.memory_gib * GIB),
            has_bf16=bool(gpu.bf16_tflops),
            is_verified=gpu.checked_against is not None,
            prices=[
                Price(**offer.model_dump(include=set(Price.model_fields)))
                for offer in price_list.offers
                if offer.gpu == gpu.id
            ],
        )
        for gpu in gpus
    ]
    return Hardware(gpus=cards, warnings=[*price_list.warnings, *age_warnings(price_list.offers)])
