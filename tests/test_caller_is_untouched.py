import copy
import random
import threading

import numpy as np
import pytest
import torch
import transformers
from small_models import LLAMA, Net, linear
from torch import nn

import dryfit


def stateful(fails):
    def forward(m, batch):
        m.calls += 1
        m.history.append(1)
        m.settings["seen"] = True
        m.counter.add_(1)
        m.plain.add_(1)
        m.late = linear(2, 2)
        x = batch.pop("x").mul_(2)
        if fails:
            raise RuntimeError("halfway")
        return m.through_closure(m.frozen(m.live(x)))

    fc = linear(3, 3)
    parts = {"live": nn.BatchNorm1d(3), "frozen": nn.BatchNorm1d(3).eval(), "fc": fc, "lock": threading.Lock()}
    model = Net(
        forward, calls=0, history=[], settings={}, plain=torch.zeros(1), through_closure=lambda x: fc(x), **parts
    )
    model.register_buffer("counter", torch.zeros(()))
    return model


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("fails", [False, True])
def test_model_and_inputs_are_as_they_were(mode, fails):
    model, batch = stateful(fails), {"x": torch.ones(4, 3)}
    state, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    if fails:
        with pytest.raises(dryfit.DryfitError, match="halfway"):
            dryfit.profile(model, args=(batch,), mode=mode, precision="bf16")
    else:
        assert dryfit.profile(model, args=(batch,), mode=mode, precision="bf16").forward_flops == 72
    torch.testing.assert_close(model.state_dict(), state)
    assert all(now is before and now.grad is None for now, before in zip(model.parameters(), parameters, strict=True))
    assert (model.calls, model.history, model.settings, model.plain.item()) == (0, [], {}, 0)
    assert (model.training, model.live.training, model.frozen.training) == (True, True, False)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert batch["x"].sum() == 12


def test_lora_checkpointing_and_attention_leave_no_mark():
    model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval(), torch.full((1, 8), 5)
    before = (repr(model), model.config.to_dict(), model.config._attn_implementation, model(tokens).logits)
    dryfit.memory(model, seq=8, lora=4, checkpointing=True, attention="eager", precision="fp16")
    assert (repr(model), model.config.to_dict(), model.config._attn_implementation) == before[:3]
    assert torch.equal(model(tokens).logits, before[3])
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not model.is_activation_checkpointing


def test_a_losses_own_parameters_get_no_gradient():
    temperature = nn.Parameter(torch.ones(3))
    trace = dryfit.trace(linear(2, 3), args=(torch.ones(1, 2),), loss=lambda output: (output / temperature).sum())
    assert trace.ops[-1].phase == "backward"
    assert temperature.grad is None


def test_random_streams_go_on_where_they_were():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    model = Net(lambda m, x: x * sum(draws()))
    seed()
    expected = draws()
    seed()
    dryfit.profile(model, args=(torch.ones(1),))
    assert draws() == expected
