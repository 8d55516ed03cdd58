"""What each provider's machines can do, and how SkyPilot names them. The rules are in data/providers.toml."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ConfigDict


class _Rules(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cluster(_Rules):
    """The instances of eight GPUs that join over one kind of network."""

    instances: str = ""  # a pattern for the instance's name
    gpus: tuple[str, ...] = ()
    network_gbits: float
    needs_best_network_tier: bool = True

    def includes(self, instance: str, gpu: str) -> bool:
        return gpu in self.gpus or bool(self.instances and re.match(self.instances, instance))


class Provider(_Rules):
    """One provider's rules. The fields are explained at the top of data/providers.toml."""

    other_names: tuple[str, ...] = ()
    multi_node: bool = False
    instance_types: str | None = None
    gpu_by_instance: dict[str, str] = {}
    accelerators: dict[str, str] = {}
    not_in_skypilot: tuple[str, ...] = ()
    clusters: tuple[Cluster, ...] = ()


class _Table(_Rules):
    accelerators: dict[str, str]
    providers: dict[str, Provider]


_CLUSTER_NODE_GPUS = 8


@cache
def _table() -> _Table:
    return _Table(**tomllib.loads((files(__package__) / "data/providers.toml").read_text(encoding="utf-8")))


@cache
def cloud_named(provider: str) -> str | None:
    """Return SkyPilot's name for a provider, however it is spelled, or None if SkyPilot has no such cloud."""
    words = re.findall(r"[a-z0-9]+", provider.lower())
    spellings = {"".join(words), *(word for word in words if word != "do")}  # as in "AWS us-east-1"; "do" is English
    clouds = [name for name, rules in _table().providers.items() if spellings & {name, *rules.other_names}]
    return clouds[0] if len(clouds) == 1 else None


def _rules_of(provider: str | None) -> Provider:
    cloud = provider and cloud_named(provider)
    return _table().providers[cloud] if cloud else Provider()


def skypilot_accelerator(gpu: str, provider: str | None = None) -> str | None:
    """Return SkyPilot's name for a GPU, at this provider if one is given, or None if it has no name for it."""
    return _rules_of(provider).accelerators.get(gpu) or _table().accelerators.get(gpu)


def gpu_of_instance(provider: str, instance: str) -> str | None:
    """Return the id of the GPU in an instance whose listing does not tell it from others of the same name."""
    rules = _rules_of(provider).gpu_by_instance
    return next((gpu for pattern, gpu in rules.items() if re.search(pattern, instance)), None)


def terms_of(provider: str, instance: str, gpu: str, gpus: int) -> dict[str, Any]:
    """Return the fields of an `Offer` that follow from its provider's rules."""
    rules = _rules_of(provider)
    terms: dict[str, Any] = {"skypilot_accelerator": skypilot_accelerator(gpu, provider)}
    if (cloud := cloud_named(provider)) is None or gpu in rules.not_in_skypilot:
        return terms
    terms |= {"skypilot_cloud": cloud, "skypilot_allows_multi_node": rules.multi_node}
    if rules.instance_types and re.fullmatch(rules.instance_types, instance):
        terms["skypilot_instance_type"] = instance
    cluster = next((cluster for cluster in rules.clusters if cluster.includes(instance, gpu)), None)
    if cluster and gpus == _CLUSTER_NODE_GPUS:
        terms |= {"joins": True, **cluster.model_dump(include={"network_gbits", "needs_best_network_tier"})}
    return terms
