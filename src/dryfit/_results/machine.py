"""The machine that a measurement was taken on."""

from dryfit._results.base import Record


class Machine(Record):
    device: str
    name: str
    threads: int
    system: str
    versions: dict[str, str]


def machine_line(machine: Machine) -> str:
    threads = f", {machine.threads} thread{'s' if machine.threads > 1 else ''}" if machine.device == "cpu" else ""
    return f"{machine.name} ({machine.device}{threads}), {machine.system}, torch {machine.versions.get('torch')}"
