"""A convolution's temporaries: torch's copies are in the peak, and cuDNN's scratch is bounded beside it."""

import pytest
import torch
from small_models import Net, linear
from torch import nn

import dryfit
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession

MIB, GIB = 2**20, 2**30
HALF = {"mode": "infer", "precision": "fp16", "gpu": "rtx-3060"}  # which leaves 11.3 GiB


def convolution(inward=64, outward=64, **options):
    return nn.Conv2d(inward, outward, 1, bias=False, device="meta", **options)


@pytest.mark.parametrize(
    ("layer", "channels_last", "copied_channels"),
    [
        (convolution(), False, 64 + 64),
        (convolution(3), False, 8 + 64),
        (convolution(3), True, 8),
        (convolution(), True, 0),
        (convolution(groups=64), False, 0),
    ],
)
def test_the_allowance_is_an_aligned_channels_last_copy_of_each_operand(layer, channels_last, copied_channels):
    shape = f"{layer.in_channels}x1024x512"  # so that a channel takes 1 MiB
    memory = dryfit.memory(layer, input=shape, batch=1, channels_last=channels_last, **HALF)
    assert memory.convolution_scratch_bytes == pytest.approx(copied_channels * MIB, abs=MIB)
    assert memory.peak_allocated_bytes == pytest.approx((layer.in_channels + 64) * MIB, abs=MIB)
    assert any("cuDNN" in note for note in memory.assumptions) is bool(copied_channels)


def test_scratch_far_from_the_peak_adds_nothing():
    model = Net(lambda net, x: net.wide(net.first(x).flatten(1)), first=convolution(8, 8), wide=linear(128, 2**14))
    assert dryfit.memory(model, input="8x4x4", batch=1024, **HALF).convolution_scratch_bytes == 0


def test_torch_copies_a_transposed_input():
    def peak(shape, arrange):
        model = Net(lambda net, x: net.layer(arrange(x)), layer=nn.Conv1d(64, 64, 1, device="meta"))
        return dryfit.memory(model, args=(torch.empty(shape, device="meta"),), **HALF).peak_allocated_bytes

    assert peak((1, 2**19, 64), lambda x: x.mT) - peak((1, 64, 2**19), lambda x: x) == 64 * MIB


@pytest.mark.parametrize(("batch", "has_room"), [(40, True), (64, False)])
def test_a_fit_with_no_room_for_scratch_is_warned_of_and_never_chosen_by_a_search(batch, has_room):
    """A sample's input and output take 128 MiB, and their copies as much again."""
    options = HALF | {"input": "64x1024x512", "batch": batch}
    memory = dryfit.memory(convolution(), **options)
    assert memory.fits and memory.headroom_bytes > 3 * GIB
    assert any("no room" in warning for warning in memory.warnings) is not has_room
    session = ModelSession(convolution(), None, None, None, options)
    prediction = predict(session.trace(session.workload), session.gpu(session.workload))
    assert prediction.footprint().fits
    assert prediction.footprint(spare_share=0.05).fits is has_room
