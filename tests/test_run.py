"""Dry runs of plain PyTorch scripts in many styles."""

import json
from pathlib import Path

import pytest
import torch
from forked_run import dry_run  # noqa: F401
from torch import nn

import dryfit

MIB = 2**20
MODEL = "model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))\n"
PARAMS = 257 * 1024 + 1025 * 10
SETUP = MODEL + "opt = torch.optim.AdamW(model.parameters())\nmodel.cuda()\nx = torch.randn(64, 256).cuda()\n"


def loop(*body, before="", setup=SETUP):
    """A script whose loop runs these lines between its forward pass and its backward pass."""
    lines = ["opt.zero_grad()", "out = model(x)", "loss = out.square().mean()", *body, "loss.backward()", "opt.step()"]
    return f"{setup}{before}\nfor step in range(1000):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("precision", "optimizer", "keywords"), [("fp32", "adamw", ""), ("amp-fp16", "adamw-fused", "fused=True")]
)
def test_the_textbook_loop_agrees_with_memory_and_speed(dry_run, precision, optimizer, keywords):
    layers = "nn.Sequential(*(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4)))"
    result = dry_run(f"""
        model = {layers}.to("cuda")
        opt, x = torch.optim.AdamW(model.parameters(), {keywords}), torch.randn(16, 256, 1024, device="cuda")
        scaler = torch.amp.GradScaler(enabled={precision != "fp32"})
        while True:
            opt.zero_grad()
            with torch.autocast("cuda", enabled=scaler.is_enabled()):
                loss = model(x).sum()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
    """)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4)))
    options = {"input": "256x1024", "batch": 16, "gpu": "l4", "precision": precision, "optimizer": optimizer}
    assert result.peak_allocated_bytes == pytest.approx(dryfit.memory(model, **options).peak_allocated_bytes, rel=0.002)
    assert result.step_seconds == pytest.approx(dryfit.speed(model, **options).step_seconds, rel=0.02)
    assert result.params == result.trainable_params == sum(p.numel() for p in model.parameters())
    assert (result.steps, result.growth_bytes_per_step, result.workload.precision) == (3, 0, precision)


def test_the_script_believes_in_the_card(dry_run):
    result = dry_run("""
        import copy, numpy as np
        assert torch.cuda.get_device_capability() == (8, 9) and "L4" in torch.cuda.get_device_name(0)
        assert torch.accelerator.current_accelerator().type == "cuda" and torch.cuda.device_count() == 1
        before = torch.cuda.memory_allocated()
        a = torch.ones(1024, 1024, device="cuda")
        assert torch.cuda.memory.memory_allocated() - before == 4 * 2**20
        free, total = torch.cuda.mem_get_info()
        assert 20 * 2**30 < free == total - 4 * 2**20
        assert (str(a.device), a.type(), a.cpu().device.type) == ("cuda:0", "torch.cuda.FloatTensor", "cpu")
        assert torch.tensor([1, 2], device=a.device).sum().item() == 3 and a.new_tensor([2.0]).is_cuda
        assert torch.empty(2, device="meta").is_meta and not torch.ones(2).is_cuda and copy.deepcopy(a).is_cuda
        assert torch.cuda.FloatTensor(np.ones(3)).is_cuda and torch.ones(2).type(torch.cuda.LongTensor).is_cuda
        assert torch.randn(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).is_cuda
        assert torch.ones(2).pin_memory().type_as(a).is_cuda and torch.empty(2, pin_memory=True).is_cpu
        with torch.device("meta"):
            layer = nn.Linear(4096, 4096)
        assert layer.weight.is_meta and layer.to_empty(device="cuda").weight.is_cuda
        with torch.device("cuda"):
            assert nn.Linear(2, 2).weight.is_cuda and torch.tensor(1.0).is_cuda
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            start.record()
            b = torch.ones(30000, 30000, device=0)
            print((b @ b).sum().item())
            end.record()
        assert start.elapsed_time(end) > 0
        assert nn.DataParallel(torch.compile(layer))(torch.ones(1, 4096).cuda()).is_cuda
    """)
    assert result.steps == 0
    assert result.peak_allocated_bytes == pytest.approx(2 * 4 * 30000**2 + 4 * 4096**2, rel=0.005)


@pytest.mark.parametrize(
    "code",
    [
        "assert nn.LazyLinear(4).cuda()(x).is_cuda",
        "torch.jit.script(model.cpu()).cuda()(x).sum().backward()",
        "(model(x).cpu() - torch.ones(10)).sum().backward()\nassert model[0].weight.grad.is_cuda",
        "with torch.autograd.graph.save_on_cpu(pin_memory=True):\n    before = torch.cuda.memory_allocated()\n"
        "    loss = model(x.repeat(99, 1)).sum()\nassert torch.cuda.memory_allocated() - before == 512\n"
        "loss.backward()",
        "from torch.nn.attention import *\nq = torch.ones(1, 1, 4096, 64).cuda()\nwith sdpa_kernel(SDPBackend.MATH):\n"
        "    F.scaled_dot_product_attention(q, q, q)\nassert torch.cuda.max_memory_allocated() > 4 * 4096**2",
        "from concurrent.futures import *\nassert ThreadPoolExecutor().submit(torch.ones(2).cuda).result().is_cuda",
        "assert torch.func.vmap(torch.func.grad(lambda row: model(row.cuda()).sum()))(x).shape == x.shape",
    ],
)
def test_rarer_parts_of_torch_behave_as_on_a_gpu(dry_run, code):
    assert dry_run(SETUP + code).steps == 0


def test_a_large_model_on_the_cpu_takes_no_host_memory_and_keeps_its_ties(dry_run):
    result = dry_run("""
        import psutil
        before = psutil.Process().memory_info().rss
        model = nn.Sequential(*(nn.Linear(16384, 16384, bias=False) for _ in range(20)))
        model[1].weight = model[0].weight
        assert model[5].weight.device.type == "cpu" and torch.cuda.memory_allocated() == 0
        model.half().to("cuda")
        assert psutil.Process().memory_info().rss - before < 2**29
        model.cpu()
        assert torch.cuda.memory_allocated() == 0
        with torch.inference_mode():
            model.cuda()(torch.ones(1, 16384).half().cuda())
    """)
    assert (result.params, result.breakdown.weights) == (19 * 16384**2, 2 * 19 * 16384**2)


BY_HAND = "w = torch.randn(256, 10, device='cuda', requires_grad=True)\nx = torch.ones(4, 256).cuda()\nwhile True:\n"


@pytest.mark.parametrize(
    "update",
    [
        "(x @ w).sum().backward()\n    with torch.no_grad(): w -= 0.1 * w.grad\n    w.grad = None",
        "(x @ w).sum().backward()\n    w.data.add_(w.grad.data, alpha=-0.1)\n    w.grad.zero_()",
        "(g,) = torch.autograd.grad((x @ w).sum(), w)\n    w = (w - 0.1 * g).detach().requires_grad_()",
    ],
)
def test_updates_by_hand_are_steps(dry_run, update):
    result = dry_run(f"{BY_HAND}    {update}\n", steps=4)
    assert (result.steps, result.trainable_params, result.growth_bytes_per_step) == (4, 2560, 0)


def test_a_step_spans_its_accumulation_and_all_of_its_optimizers(dry_run):
    def script(rounds):
        return f"""
            critic, generator = nn.Linear(4096, 4096).cuda(), nn.Linear(8, 4096).cuda()
            slow, fast = (torch.optim.SGD(part.parameters(), 0.1) for part in (generator, critic))
            x = torch.ones(8192, 4096).cuda()
            while True:
                for _ in range({rounds}):
                    for _ in range(2):
                        critic(x).sum().backward()
                    fast.step()
                generator(x[:1, :8]).sum().backward()
                slow.step()
        """

    once, five = dry_run(script(1)), dry_run(script(5))
    assert (once.steps, five.steps, five.trainable_params) == (3, 3, 4097 * 4096 + 9 * 4096)
    assert five.step_seconds == pytest.approx(5 * once.step_seconds, rel=0.02)


def test_a_second_model_counts_and_a_deleted_one_does_not(dry_run):
    before = "import copy\nteacher = copy.deepcopy(model)\nold = nn.Linear(9, 9).cuda()\nold(x[:, :9])\ndel old"
    result = dry_run(loop("with torch.no_grad(): teacher(x)", before=before))
    assert (result.params, result.trainable_params) == (2 * PARAMS, PARAMS)
    assert {line.code: line.holds.get("weights") for line in result.lines}[
        "teacher = copy.deepcopy(model)"
    ] == 4 * PARAMS


def test_the_parameters_are_those_of_the_steps_and_not_of_a_model_that_is_loaded_afterwards(dry_run):
    afterwards = "del model, opt, out, loss\nnn.Linear(256, 2).cuda()(x)"
    result = dry_run(loop().replace("range(1000)", "range(2)") + afterwards)
    assert (result.steps, result.params, result.trainable_params) == (2, PARAMS, PARAMS)


def test_stand_ins_keep_the_loop_on_its_path_and_are_listed(dry_run):
    guards = [
        "if torch.isnan(loss) or loss > 50: raise RuntimeError",
        "assert (out.abs() < 1e4).all() and torch.allclose(out, out)",
        "if loss < 0.9: break",
        "if not torch.isfinite(out).all(): continue",
        "value = loss.item()",
        "if value < 1e-3: break",
        "np.random.choice(10, p=out[0].softmax(0).double().detach().cpu().numpy() * 0 + 0.1)",
        "assert abs(out[0].softmax(0).detach().cpu().numpy().sum() - 1) < 1e-6",
        "torch.distributions.Categorical(out.softmax(1)).sample().tolist()",
        "print(f'{loss:.3f}', loss)",
    ]
    result = dry_run(loop(*guards, before="import numpy as np"))
    assert result.steps == 3
    assert [branch.code for branch in result.branches] == [*guards[:4], guards[5]]
    assert {sync.code for sync in result.syncs} == set(guards) - {guards[5]}


@pytest.mark.parametrize(
    ("keeping", "variable", "nbytes"),
    [
        ("kept.append(torch.cat([x] * 1024))", "kept", 64 * MIB),
        ("total += model[0](torch.cat([x] * 1024)).sum()", "total", 64 * MIB),
        ("meter.history[step] = out.detach()", "meter.history", 2560),
    ],
)
def test_memory_that_grows_is_tied_to_the_line_that_keeps_it(dry_run, keeping, variable, nbytes):
    before = "import types\nkept, total, meter = [], 0, types.SimpleNamespace(history={})"
    result = dry_run(loop(keeping, before=before))
    assert result.growth_bytes_per_step == nbytes
    assert (result.growing_lines[0].code, result.growing_lines[0].variable) == (keeping, variable)
    assert result.out_of_memory_step == 4 + result.headroom_bytes // nbytes
    assert result.fits == (nbytes < MIB)


def test_batches_that_get_longer_are_no_leak(dry_run):
    assert dry_run(loop("x = torch.ones(100 * (step + 1), 256).cuda()")).growth_bytes_per_step == 0


def test_the_evaluation_after_an_epoch_is_seen_on_request(dry_run):
    script = f"""{SETUP}
loader = torch.utils.data.DataLoader(torch.ones(10000, 256), batch_size=2)
for epoch in range(9):
    for batch in loader:
        model(batch.cuda()).sum().backward()
        opt.step()
    scores = model(torch.ones(100000, 256, device="cuda"))
    del scores
"""
    stopped, through = dry_run(script), dry_run(script, through_epoch=True)
    assert stopped.peak_allocated_bytes < 30 * MIB < 4 * 100000 * 2048 < through.peak_allocated_bytes
    assert (through.lines[0].code[:6], through.step_seconds, through.steps) == ("scores", stopped.step_seconds, 3)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (SETUP + "model(x[:, :3])", "raised RuntimeError.*train.py:6. This is the script's own error"),
        (SETUP + "model(x.cpu())", "same device.*own error"),
        (SETUP + "raise ValueError('bad meta data')", "ValueError: bad meta data at train.py:6.*own error"),
        ("raise SystemExit(3)", "exited with status 3"),
        (SETUP + "torch.cuda.CUDAGraph().capture_begin()", "limit of dryfit's"),
        ("print(1)", "ended, and put nothing on the GPU"),
        (loop().replace(".cuda()", ""), "trains on the CPU"),
        ("import os; os._exit(9)", "status 9 before anything was recorded"),
    ],
)
def test_a_script_that_gives_no_answer_is_told_why(dry_run, capfd, code, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dry_run(code)
    traceback = capfd.readouterr().err
    assert ('train.py", line' in traceback) == message.endswith("own error")
    assert "_dry_run" not in traceback


def test_the_largest_value_of_an_argument_fits_and_the_next_does_not(dry_run):
    script = "import sys\nx = torch.empty(int(sys.argv[2]), 2**28, device='cuda')\nx + 1\n"
    result = dry_run(script, argv=["--rows", 3], find_max="--rows", price_on="t4,h100-sxm")
    assert result.max_value == result.capacity_bytes // 2**31
    assert [(row.gpu, row.fits) for row in result.on_gpus] == [("l4", True), ("t4", True), ("h100-sxm", True)]
    assert result.on_gpus[2].step_seconds == dry_run(script, argv=["--rows", 3], gpu="h100-sxm").step_seconds
    assert all(
        row.usd_per_thousand_steps == pytest.approx(row.usd_per_hour * row.step_seconds / 3.6) for row in result.on_gpus
    )
    with pytest.raises(dryfit.DoesNotFit):
        dry_run(script, argv=["--rows", result.max_value + 1], require_fit=True)


def test_a_result_saves_and_reopens_and_its_page_shows_the_source_as_text(dry_run, cli):
    result = dry_run(loop("loss.item()  # </code><script>alert(1)</script>"), output="run.json")
    Path("train.py").unlink()
    assert dryfit.show("run.json", output="run.html") == result
    page = Path("run.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page
    assert "train.py:" in cli("show", "run.json").output
    assert {row.name for row in dryfit.compare("run.json", "run.json").rows} >= {"step", "peak reserved"}


def test_the_command_runs_a_module_in_a_process_of_its_own_and_keeps_its_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("best.pt").write_text("a month of training")
    Path("trainer.py").write_text(
        "import sys, torch\nprint('args', sys.argv[1:])\ntorch.save(torch.ones(2**33, device='cuda'), 'best.pt')\n"
    )
    answer = cli("run", "--gpu", "t4", "--json", "--require-fit", "-m", "trainer", "--", "--gpu", "7")
    result = json.loads(answer.stdout)
    assert (answer.exit_code, result["fits"], result["lines"][0]["line"]) == (1, False, 3)
    assert result["would_write"] == [{"path": "best.pt", "action": "changed"}]
    assert "args ['--gpu', '7']" in answer.stderr
    assert Path("best.pt").read_text() == "a month of training"
