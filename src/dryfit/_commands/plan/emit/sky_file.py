"""What every SkyPilot task has, whether it trains or serves: a name, a cloud, machines, and remarks."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dryfit._hardware.prices import Offer
from dryfit._hardware.providers import skypilot_accelerator

RANK_AND_ADDRESS = 'NODE_RANK=$SKYPILOT_NODE_RANK MASTER_ADDR=$(echo "$SKYPILOT_NODE_IPS" | head -n 1)'


class Needs(NamedTuple):
    """What a task asks of each of its `nodes` machines."""

    gpu: str
    gpus: int
    nodes: int
    host_bytes: int
    disk_gb: int


def cluster_name_of(folder: Path) -> str:
    return "-".join(["dryfit", *re.findall(r"[a-z0-9]+", folder.resolve().name.lower()[:20])])


def cloud_of(offer: Offer | None, gpus_per_node: int, nodes: int) -> str | None:
    """Return the cloud in which SkyPilot rents these machines of the offer, or None if it cannot."""
    if offer is None or not (offer.skypilot_instance_type or offer.skypilot_accelerator):
        return None
    if offer.gpus < gpus_per_node or (nodes > 1 and not offer.skypilot_allows_multi_node):
        return None
    return offer.skypilot_cloud if nodes == 1 or offer.gpus == gpus_per_node else None


def machine_resources(cloud: str | None, offer: Offer | None, needs: Needs) -> dict[str, Any]:
    resources: dict[str, Any] = {"infra": cloud} if cloud else {}
    if cloud and offer and offer.skypilot_instance_type:
        resources["instance_type"] = offer.skypilot_instance_type
    elif cloud and offer:
        resources["accelerators"] = f"{offer.skypilot_accelerator}:{offer.gpus}"
    else:
        name = skypilot_accelerator(needs.gpu) or re.sub(r"[^\w-]", "", needs.gpu).upper()
        resources["accelerators"] = f"{name}:{needs.gpus}"
    if "accelerators" in resources:
        resources["memory"] = f"{math.ceil(needs.host_bytes / 2**30)}+"
    resources["disk_size"] = min(needs.disk_gb, int(offer.disk_gb)) if offer and offer.disk_gb else needs.disk_gb
    if cloud and offer and offer.needs_best_network_tier and needs.nodes > 1:
        resources["network_tier"] = "best"
    return resources


def task_text(task: Mapping[str, Any], remarks: Iterable[str]) -> str:
    """Return the task's YAML without its empty fields, under the remarks."""
    lines = [line for remark in remarks for line in textwrap.wrap(remark, 116, break_on_hyphens=False)]
    stated = {key: value for key, value in task.items() if value}
    return "".join(f"# {line}\n" for line in lines) + yaml.safe_dump(stated, sort_keys=False, width=200)
