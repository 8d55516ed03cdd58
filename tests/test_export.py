"""Exported parts, info.json and the hand-over to accelerate and torch.distributed.pipelining."""

import json
import subprocess
import sys

import pytest
import torch
import torchvision
import transformers
from small_models import GPT2, TINY_LLAMA, Net, from_config, linear
from torch import nn
from torch.distributed import pipelining

import dryfit


def chained(folder, *values):
    for number in range(len(list(folder.glob("*.pt2")))):
        values = torch.export.load(folder / f"{number}.pt2").module()(*values)
    return values[0]


def test_gpt2s_parts_run_without_dryfit_and_its_info_is_counted(tmp_path):
    model, folder = from_config(GPT2).eval(), tmp_path / "new/parts"
    model.save_pretrained(tmp_path / "model")
    cuts = "transformer.h.1,transformer.h.2,transformer.ln_f,lm_head"
    dryfit.split(tmp_path / "model", seq=13, at=cuts, export=folder)
    script = """if 1:
        import json, sys, torch
        values = (torch.arange(21).view(3, 7),)
        for number in range(5):
            values = torch.export.load(f"{number}.pt2").module()(*values)
        assert not {"dryfit", "transformers"} & set(sys.modules)
        print(json.dumps(values[0].tolist()))
    """
    printed = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, check=True).stdout
    torch.testing.assert_close(torch.tensor(json.loads(printed)), model(torch.arange(21).view(3, 7)).logits)

    info, width = json.loads((folder / "info.json").read_text()), 32
    block_flops, block_params = 13 * (12 * width**2 + 2 * 5 * width), 12 * width**2 + 13 * width
    assert info["shapes"] == [[1, 0], *[[1, 0, width]] * 4, [1, 0, 96]]
    assert info["flops"] == [*[block_flops] * 3, 5 * 13 * width, 13 * width * 96]
    assert info["params"] == [block_params + (96 + 64) * width, block_params, block_params, 2 * width, 96 * width]
    assert len(info["times"]) == 5 and min(info["times"]) > 0
    assert dryfit.split(folder / "info.json", parts=2).stages[0].modules == ["0", "1"]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_llamas_parts_give_its_output_at_other_lengths(tmp_path, attention):
    model = from_config(TINY_LLAMA, attn_implementation=attention)
    dryfit.split(model, seq=9, at="model.layers.0.self_attn.v_proj,model.layers.1.mlp", export=tmp_path)
    assert model.training and not any(module._forward_pre_hooks for module in model.modules())
    for shape in ((1, 1), (2, 30)):
        tokens = torch.randint(96, shape)
        torch.testing.assert_close(chained(tmp_path, tokens), model.eval()(tokens).logits)


def test_a_resnets_and_a_vits_parts_give_their_outputs(tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5)
    vit = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(vit.heads.head.weight)
    images = torch.randn(3, 3, 32, 32)
    for name, model, options in (("resnet", resnet, {"at": "relu,layer2.0.bn2"}), ("vit", vit, {"parts": 3})):
        split = dryfit.split(model, image=32, export=tmp_path / name, **options)
        torch.testing.assert_close(chained(tmp_path / name, images), model.eval()(images), atol=1e-4, rtol=1e-4)
        info = json.loads((tmp_path / name / "info.json").read_text())
        assert (info["shapes"][0], info["shapes"][-1]) == ([1, 3, 32, 32], [1, 5])
        assert info["params"] == [stage.params for stage in split.stages]


def test_a_length_that_no_crossing_tensor_shows_still_crosses(tmp_path):
    def forward(net, x):
        return net.spread(net.pool(x.mean(1)))[:, None].expand(-1, 2 * x.shape[1], -1) / x.shape[1]

    model = Net(forward, pool=linear(4, 4), spread=linear(4, 4))
    dryfit.split(model, input="5x4", parts=2, export=tmp_path)
    x = torch.randn(1, 9, 4)
    torch.testing.assert_close(chained(tmp_path, x), model(x))


@pytest.mark.parametrize(
    ("condition", "length", "allowed", "refused"),
    [(lambda n: n > 10, 8, 3, 20), (lambda n: n > 10, 12, 30, 4), (lambda n: n % 2, 8, 4, 5)],
)
def test_parts_refuse_a_size_at_which_the_model_takes_another_path(tmp_path, condition, length, allowed, refused):
    model = Net(lambda net, x: net.b(net.a(x) * (2 if condition(x.shape[1]) else 1)), a=linear(4, 4), b=linear(4, 4))
    dryfit.split(model, input=f"{length}x4", parts=2, export=tmp_path)
    x = torch.randn(1, allowed, 4)
    torch.testing.assert_close(chained(tmp_path, x), model(x))
    with pytest.raises((AssertionError, RuntimeError)):
        chained(tmp_path, torch.randn(1, refused, 4))


def test_a_length_that_export_fixes_is_warned_of(tmp_path):
    model = Net(lambda net, x: net.rnn(net.table(x))[0], table=nn.Embedding(9, 4), rnn=nn.GRU(4, 4, batch_first=True))
    assert "take only" in dryfit.split(model, args=(torch.ones(1, 3).long(),), parts=2, export=tmp_path).warnings[-1]


def test_the_device_map_keeps_every_tie_on_one_device(tmp_path, config_file):
    settings = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 2}
    dryfit.split(config_file(settings), seq=8, parts=2, device_map=tmp_path / "map.json")
    device_map = json.loads((tmp_path / "map.json").read_text())
    assert device_map["cls.predictions.bias"] == device_map["cls.predictions.decoder"] == 0


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda net, x: net.b(y if (y := net.a(x)).sum() > 0 else -y), "cannot capture"),
        (lambda net, x: net.b(net.a(x) + torch.randn_like(x)), "do not give the model's output"),
    ],
)
def test_a_failed_export_leaves_nothing(tmp_path, forward, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.split(Net(forward, a=linear(4, 4), b=linear(4, 4)), input="4", parts=2, export=tmp_path / "parts")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_nothing_and_a_used_folder_is_refused(tmp_path, monkeypatch):
    model, save = nn.Sequential(linear(4, 4), linear(4, 4)), torch.export.save

    def fill_up(program, path):
        if path.name == "1.pt2":
            raise OSError(28, "No space left on device")
        save(program, path)

    monkeypatch.setattr(torch.export, "save", fill_up)
    with pytest.raises(dryfit.DryfitError, match="No space left"):
        dryfit.split(model, input="4", parts=2, export=tmp_path / "parts")
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(dryfit.DryfitError, match="new or empty"):
        dryfit.split(model, input="4", parts=2, export=tmp_path)
    with pytest.raises(dryfit.DryfitError, match="no weights"):
        dryfit.split(model.to("meta"), input="4", parts=2, export=tmp_path / "parts")


def covered_once(model, device_map):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return all(sum(f"{name}.".startswith(f"{key}.") for key in device_map) == 1 for name, _ in tensors)


@pytest.mark.parametrize("settings", [GPT2, TINY_LLAMA], ids=["gpt2", "llama"])
def test_from_pretrained_loads_the_device_map(tmp_path, settings):
    model, tokens = from_config(settings).eval(), torch.arange(8)[None]
    model.save_pretrained(tmp_path)
    dryfit.split(tmp_path, seq=8, parts=2, device_map=tmp_path / "map.json")
    device_map = json.loads((tmp_path / "map.json").read_text())
    assert covered_once(model, device_map) and set(device_map.values()) == {0, 1}
    assert device_map["lm_head"] == (0 if model.config.tie_word_embeddings else 1)
    without_gpus = {name: ("cpu", "disk")[device] for name, device in device_map.items()}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=without_gpus, offload_folder=tmp_path
    )
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_the_device_map_names_loose_tensors_and_idle_modules(tmp_path):
    model = Net(
        lambda net, x: net.b(net.a(x + net.offset)) * net.gain, a=linear(4, 4), idle=linear(4, 4), b=linear(4, 4)
    )
    model.gain = nn.Parameter(torch.ones(4))
    model.register_buffer("offset", torch.ones(4), persistent=False)
    dryfit.split(model, input="4", parts=2, device_map=tmp_path / "map.json")
    assert json.loads((tmp_path / "map.json").read_text()) == {"gain": 1, "offset": 0, "a": 0, "idle": 0, "b": 1}


def test_torchs_own_frontend_takes_the_split_spec():
    model = nn.Sequential(*(nn.Sequential(linear(8, 8), nn.Tanh()) for _ in range(6)))
    split = dryfit.split(model, input="8", parts=3)
    spec = {name: pipelining.SplitPoint[point] for name, point in split.split_spec.items()}
    pipe = pipelining.pipeline(model, (torch.ones(1, 8),), split_spec=spec)
    sizes = [sum(p.numel() for p in pipe.get_stage_module(stage).parameters()) for stage in range(pipe.num_stages)]
    assert sizes == [stage.params for stage in split.stages] == [128] * 3
