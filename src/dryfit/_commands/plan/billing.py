"""Turns the time of a step into a job's hours and dollars, with start-up and with spot interruptions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dryfit._commands.plan.emit.sizes import seconds_between_checkpoints
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.machines import Machine
from dryfit._predict.pass_table import Floats

COST, TIME, ENERGY = range(3)  # the rows of a table of scores: dollars, seconds and joules for one sample
SCORE_OF_GOAL = {"cost": COST, "time": TIME, "energy": ENERGY}

# These allowances are judgements. None was measured, and --startup replaces the first three.
_PROVISIONING_SECONDS, _CLUSTER_PROVISIONING_SECONDS = 5 * 60, 10 * 60
_INSTALLING_SECONDS = 5 * 60
_DOWNLOAD_BYTES_PER_SECOND = 100e6  # to each machine, until the weights are loaded
SPOT_HOURS_BETWEEN_INTERRUPTIONS = 24  # of one machine

_ROUNDING = 1e-9  # a job that is so little over a whole number of steps takes no further one


class Totals(NamedTuple):
    """A whole job. `steps` is a whole number, and is 0 if a budget buys none."""

    steps: Floats
    seconds: Floats
    usd: Floats


class Billing:
    """The terms of each row of a search: its machine's price and start-up, and the samples in its step."""

    def __init__(self, job: Job, machines: Sequence[Machine], step_samples: Sequence[float]) -> None:
        self._job, self.step_samples = job, np.array(step_samples, float)
        terms = {id(machine): machine for machine in machines}
        by_machine = {key: _terms_of(job, machine) for key, machine in terms.items()}
        table = np.array([by_machine[id(machine)] for machine in machines], float).reshape(-1, 3)
        self._usd_per_second, self.startup_seconds, self.spot_slowdown = table.T

    def totals(self, rows: slice | int, step_seconds: Floats | float) -> Totals | None:
        """Return what the job takes, or None if it has neither a size nor a budget."""
        job, startup_seconds = self._job, self.startup_seconds[rows]
        step_seconds = step_seconds * self.spot_slowdown[rows]
        if job.samples:
            steps = np.ceil(job.samples / self.step_samples[rows] * (1 - _ROUNDING))
        elif job.budget_usd:
            steps = np.floor(self._seconds_bought(rows) / np.maximum(step_seconds, _ROUNDING))
        else:
            return None
        seconds = startup_seconds + steps * step_seconds
        return Totals(steps, seconds, seconds * self._usd_per_second[rows])

    def scores(self, rows: slice | int, step_seconds: Floats | float, step_joules: Floats | float) -> Floats:
        """Return the dollars, seconds and joules for one sample. Each rises with the step's, so bounds stay bounds."""
        job, step_samples = self._job, self.step_samples[rows]
        seconds, joules = step_seconds * self.spot_slowdown[rows] / step_samples, step_joules / step_samples
        totals = self.totals(rows, step_seconds)
        if totals is None:
            return np.array([seconds * self._usd_per_second[rows], seconds, joules])
        samples = totals.steps * step_samples
        if job.samples:
            return np.array([totals.usd, totals.seconds, joules * samples]) / job.samples
        per_sample = np.where(samples > 0, 1 / np.maximum(samples, 1), math.inf)
        paid_seconds = self.startup_seconds[rows] + self._seconds_bought(rows) + _ROUNDING
        return np.array([(job.budget_usd or 0) * per_sample, paid_seconds * per_sample, joules])

    def _seconds_bought(self, rows: slice | int) -> Floats:
        paid_seconds = (self._job.budget_usd or 0) / self._usd_per_second[rows]
        allowed_seconds = np.minimum(paid_seconds, 3600 * (self._job.deadline_hours or math.inf))
        seconds: Floats = np.maximum(allowed_seconds - self.startup_seconds[rows], 0)
        return seconds


def _terms_of(job: Job, machine: Machine) -> tuple[float, float, float]:
    """Return the dollars a second, the start-up, and the factor by which interruptions lengthen the run."""
    startup_seconds, slowdown = _startup_seconds(job, machine), 1.0
    if machine.offer and machine.offer.is_spot:
        # The loss of any machine stops them all. The job starts up again, and repeats the work since its checkpoint.
        per_second = machine.instances / (3600 * SPOT_HOURS_BETWEEN_INTERRUPTIONS)
        exposure = per_second * seconds_between_checkpoints(job.checkpoint_bytes, machine.instances, is_spot=True)
        slowdown = math.exp(min(per_second * startup_seconds, 50)) * math.expm1(min(exposure, 50)) / exposure
    # One's own machine has no price, so its cost goes by its GPUs' time.
    return (machine.usd_per_hour or machine.gpus) / 3600, startup_seconds, slowdown


def _startup_seconds(job: Job, machine: Machine) -> float:
    """Return the time from renting to the first step. Machines start side by side, and each is paid for."""
    if job.startup_hours is not None:
        return 3600 * job.startup_hours
    if machine.offer is None:
        return 0.0
    provisioning_seconds = _CLUSTER_PROVISIONING_SECONDS if machine.instances > 1 else _PROVISIONING_SECONDS
    return provisioning_seconds + _INSTALLING_SECONDS + job.download_bytes / _DOWNLOAD_BYTES_PER_SECOND
