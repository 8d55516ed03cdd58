"""The warning that names the parts of a model that never ran."""

import torch
from small_models import Net
from torch import nn
from torch.nn import functional

import dryfit
from dryfit._capture.tracer import Tracer
from dryfit._hardware.gpus import DEFAULT_GPU, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._models.find_model import find_model
from dryfit._workload.workload import Workload


def linear():
    return nn.Linear(8, 8, bias=False)


def warnings_of(run, **parts):
    return dryfit.profile(Net(run, **parts), args=(torch.ones(1, 8),)).warnings


def test_only_the_topmost_idle_module_and_a_large_loose_parameter_are_named():
    spare, table = nn.Sequential(linear(), linear()), nn.Parameter(torch.ones(50))
    (warning,) = warnings_of(lambda m, x: m.used(x), used=linear(), spare=spare, table=table)
    assert warning.startswith("spare (128 parameters) and table (50 parameters) never ran")


def test_tied_weights_and_those_read_without_a_call_are_not_named():
    used, tied = linear(), linear()
    tied.weight = used.weight

    def run(model, x):
        return functional.linear(model.used(x), model.read.weight.T) + model.cast.weight.half().sum()

    assert not warnings_of(run, used=used, tied=tied, read=linear(), cast=linear())


def test_experts_that_no_token_picked_are_not_named():
    def run(model, x):
        return model.choices[int(model.router(x).argmax())](x)

    assert not warnings_of(run, router=linear(), choices=nn.ModuleList(linear() for _ in range(8)))


def test_a_folded_trace_names_the_idle_parts_of_every_block():
    model = nn.Sequential(*(Net(lambda m, x: m.used(x), used=linear(), spare=linear()) for _ in range(12)))
    tracer, gpu = Tracer(find_model(model)), find_gpu(DEFAULT_GPU, known_gpus(None, ()))
    folded, whole = (tracer(Workload(model="blocks", input="8"), gpu, folded=folded) for folded in (True, False))
    assert len(folded.parameters) < len(whole.parameters)
    assert folded.warnings == whole.warnings
    assert whole.warnings[0].startswith("*.spare (768 parameters)")
