"""Every kind of MODEL, and the message for each way that one can be wrong."""

import json
import socket
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
import torchvision
import transformers
from small_models import LLAMA, LLAMA_PARAMS, linear, use_hub
from torch import nn

import dryfit
from dryfit._models.find_model import find_model
from dryfit._models.hub import fetch_weights

# From each model's published checkpoint.
PUBLISHED_PARAMS = {
    "gpt2-xl": 1_557_611_200,
    "t5-small": 60_506_624,
    "santacoder": 1_124_886_528,
    "llama-2-7b": 6_738_415_616,
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.2-1b": 1_235_814_400,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "uniskip": 20_000 * 620 + 3 * 2400 * (620 + 2400 + 2),
}


@pytest.mark.parametrize("name", [model.name for model in dryfit.models().models])
def test_built_in_models_trace(name):
    profile = dryfit.profile(name, seq=8, depth=0)
    assert profile.params == PUBLISHED_PARAMS.get(name, profile.params) > 0
    assert profile.forward_flops > 0
    assert not profile.uncounted_ops


def params_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "image", "build"),
    [
        ("torchvision:resnet18", 224, torchvision.models.resnet18),
        ("torchvision:regnet_x_400mf", 224, torchvision.models.regnet_x_400mf),  # it reads values as it is built
        ("torchvision:inception_v3", 299, lambda: torchvision.models.inception_v3(init_weights=False)),
        ("timm:test_vit", 160, lambda: timm.create_model("test_vit")),
    ],
)
def test_image_models_train_with_cross_entropy(name, image, build):
    profile = dryfit.profile(name, mode="train", batch=2)
    assert (profile.params, profile.workload.image) == (params_of(build()), image)
    assert "aten.nll_loss_backward" in {row.name for row in profile.operators}


def test_another_image_size_rebuilds_a_model_of_fixed_size():
    assert dryfit.profile("timm:test_vit", image=64).params == params_of(timm.create_model("test_vit", img_size=64))


def test_a_detector_does_the_work_of_its_box_head():
    profile = dryfit.profile("torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", mode="train")
    head = next(layer for layer in profile.layers if layer.name == "roi_heads.box_head")
    assert 384 <= head.output_shapes[0][0] <= 512  # it draws 384 negatives and 128 positives, which may overlap here
    assert any("keeps every box" in note for note in profile.assumptions)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
SEQ2SEQ = {
    "d_model": 48,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("BertForQuestionAnswering", SMALL),
        ("RobertaForMaskedLM", SMALL | {"max_position_embeddings": 66}),
        ("BigBirdForMaskedLM", SMALL | {"max_position_embeddings": 64}),  # it rebuilds its attention in forward
        ("LlamaForSequenceClassification", SMALL),
        ("ViTForImageClassification", SMALL),
        ("Wav2Vec2ForCTC", SMALL),
        ("WhisperForConditionalGeneration", SEQ2SEQ),
        ("BartForConditionalGeneration", SEQ2SEQ),
        ("MambaForCausalLM", {"hidden_size": 16, "num_hidden_layers": 1}),
    ],
)
def test_text_image_audio_and_encoder_decoder_models_compute_their_own_loss(config_file, task, settings):
    model_class = getattr(transformers, task)
    config = model_class.config_class(**settings, architectures=[task])
    options = {"seq": 8} if "Mamba" in task else {}
    profile = dryfit.profile(config_file(json.loads(config.to_json_string())), mode="train", batch=2, **options)
    assert profile.params == params_of(model_class(config))
    assert profile.backward_flops > profile.forward_flops > 0
    assert not profile.uncounted_ops
    assert not any("sum of the model's outputs" in note for note in profile.assumptions)
    assert any("fused kernels" in note for note in profile.assumptions) == ("Mamba" in task)


def test_a_folder_and_a_config_with_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"dtype": "bfloat16"}), encoding="utf-8-sig")
    profile = dryfit.profile(tmp_path)
    assert (profile.params, profile.workload.seq, profile.workload.precision) == (LLAMA_PARAMS, 512, "bf16")


def test_a_config_cannot_name_a_kernel_to_download(config_file):
    trace = dryfit.trace(config_file(LLAMA | {"attn_implementation": "someone/kernel"}), seq=4)
    assert any("scaled_dot_product" in op.kernel.name for op in trace.ops)


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "neighbour.py").write_text("WIDTH = 6\n")
    source = """
        import torch
        from neighbour import WIDTH

        def bare():
            print("building")
            return torch.nn.Linear(WIDTH, 2)

        def huge():
            return torch.nn.Linear(10**6, 10**6), (torch.ones(3, 10**6),)

        def with_loss():
            return {"model": bare(), "kwargs": {"input": torch.ones(5, WIDTH)}, "loss": lambda y: y.tanh().mean()}

        def image():
            return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Flatten(), torch.nn.Linear(256, 2))

        def wrong():
            return "a model"

        def broken():
            return 1 / 0
    """
    (tmp_path / "my_models.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "flops"),
    [
        ("my_models.py:bare", {"input": "6", "batch": 4}, 2 * 4 * 12),
        ("my_models:bare", {"input": "7x6:float32"}, 2 * 7 * 12),
        ("my_models.py:huge", {}, 2 * 3 * 10**12),
        ("my_models.py:with_loss", {"mode": "train", "batch": 8}, 2 * 8 * 12),
        ("my_models.py:image", {"image": 8}, 2 * (64 * 12 + 512)),
        ("my_models.py:image", {"input": "5x3x8x8"}, 5 * 2 * (64 * 12 + 512)),  # with the batch written in
    ],
)
def test_factories(factories, model, options, flops):
    assert dryfit.profile(model, **options).forward_flops == flops


def test_what_a_model_prints_stays_out_of_the_json(factories, cli):
    assert json.loads(cli("profile", "my_models.py:bare", "--input", "6", "--json").stdout)["params"] == 14


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile my_models.py:baer", "Did you mean bare"),
        ("profile my_models.py", "my_models.py:FUNCTION"),
        ("profile absent.py:bare", "There is no file absent.py"),
        ("profile my_models.py:bare", "Give --input"),
        ("profile my_models.py:wrong", "returned a str"),
        ("profile my_models.py:broken", "(my_models.py, line 22): ZeroDivisionError"),
        ("profile my_models.py:bare --input 5", "on inputs of 1x5:float32"),
        ("profile my_models.py:image --input 4x8x8", "raised in 0"),
        ("profile my_models.py:bare --input 6:float33", "not a dtype"),
        ("profile torchvision:resnet5O", "resnet50"),
        ("profile timm:vit_bse_patch16_224", "vit_base_patch16_224"),
        ("profile timm:test_vit --seq 8", "takes images"),
        ("profile gpt2 --seq 1025", "more than the model's context of 1024"),
        ("profile gpt2 --batch 0", "--batch cannot be 0"),
        ("profile gpt2 --precision fp8", "'amp-bf16'"),
        ("profile gpt2 --checkpointing", "training only"),
        ("profile gpt2 -o table.xls", "End its name in .json"),
        ("profile missing/config.json", "no file or folder"),
        ("memory gpt2 --gpu rtx-4091", "Did you mean rtx-4090"),
        ("memory gpt2 --gpu t4 --precision bf16", "no bf16 units"),
        ("memory gpt2 --lora 4 --lora-targets c_atn", "Did you mean c_attn"),
        ("memory gpt2 --quant nf4", "Add --lora"),
        ("memory bert-base --mode generate", "can generate"),
        ("speed gpt2", "Add --gpu"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(factories, cli, arguments, message):
    result = cli(*arguments.split())
    errors = [line for line in result.stderr.splitlines() if line != "building"]
    assert (result.exit_code, result.stdout, len(errors)) == (2, "", 1)
    assert message in errors[0]


def test_debug_shows_the_traceback(factories, cli):
    assert "return 1 / 0" in cli("profile", "my_models.py:broken", "--debug").stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama9"}, "pip install --upgrade transformers"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "code from its own repository"),
        ({"peft_type": "LORA"}, "--lora RANK"),
        (LLAMA | {"hidden_size": "wide"}, "could not be built"),
        ([1, 2], "no JSON object"),
    ],
)
def test_configs_that_cannot_be_used(config_file, settings, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(config_file(settings))


def test_modules_that_cannot_be_used():
    with pytest.raises(dryfit.DryfitError, match="lazy layers"):
        dryfit.profile(nn.LazyLinear(3), args=(torch.ones(1, 2),))
    with pytest.raises(dryfit.DryfitError, match="one number"):
        dryfit.memory(linear(2, 3), args=(torch.ones(1, 2),), loss=lambda output: output)
    with pytest.raises(dryfit.DryfitError, match="Did you mean batch"):
        dryfit.profile("gpt2", batch_size=2)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A local stand-in for the Hugging Face Hub. It yields the paths that were asked for."""
    asked, body = [], json.dumps(LLAMA).encode()
    refusals = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "empty": (404, "EntryNotFound")}
    refusals |= {"busy": (429, ""), "down": (503, "")}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            status, code = refusals.get(
                self.path.removeprefix("/api/models").split("/")[2], (200, "") if "/small/" in self.path else (403, "")
            )
            if status == 200 and not self.path.endswith("/config.json"):
                status, code = 404, "EntryNotFound"
            if "/unknown" in self.path:
                status, code = 404, "RevisionNotFound"
            commit = ("b" if "/v2/" in self.path else "a") * 40
            self.send_response(status)
            for name, value in {"X-Error-Code": code, "ETag": '"1"', "X-Repo-Commit": commit}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    use_hub(monkeypatch, server.server_port, tmp_path)
    yield asked
    server.shutdown()


def test_a_hub_id_asks_only_for_settings_and_headers(hub):
    assert dryfit.profile("team/small", seq=4).params == LLAMA_PARAMS
    assert all(path.endswith((".json", "/model.safetensors")) for path in hub if path.startswith("/team"))


def test_without_a_network_a_fetched_config_serves_and_another_is_refused_at_once(hub, monkeypatch, tmp_path):
    fetched = dryfit.profile("team/small", seq=4)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, closed.getsockname()[1], tmp_path)
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waits to try again"))
        assert dryfit.profile("team/small", seq=4) == fetched
        with pytest.raises(dryfit.DryfitError, match="could not be reached"):
            dryfit.profile("team/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("team/gated", "hf auth login"),
        ("team/absent", "There is no model"),
        ("team/empty", "no config.json"),
        ("team/lama-3-8b", "refused.*HTTP 403.*Did you mean llama-3-8b"),
        ("team/busy", "limiting your requests"),
        ("team/down", "HTTP 503.*Try again later"),
    ],
)
def test_hub_refusals_say_what_to_do(hub, name, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(name)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("gated", None, "is gated"),
        ("absent", None, "There is no model"),
        ("busy", None, "limiting your requests"),
        ("small", "unknown", "no branch, tag or commit 'unknown'"),
    ],
)
def test_a_failed_download_of_weights_says_why(hub, monkeypatch, name, revision, message):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(dryfit.DryfitError, match=message):
        fetch_weights(f"{name}/{name}", revision)


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for fetch in (dryfit.profile, fetch_weights):
        with pytest.raises(dryfit.DryfitError, match="HF_HUB_OFFLINE is set"):
            fetch("team/small")
    assert hub == []


def test_a_revision_is_fetched_and_its_commit_kept(hub, tmp_path):
    assert (find_model("team/small").commit, find_model("team/small", "v2").commit) == ("a" * 40, "b" * 40)
    dryfit.trace("team/small", seq=4, revision="v2", output=tmp_path / "saved")
    flags = dryfit.memory(tmp_path / "saved", revision="v2").workload.flags()
    assert flags[:2] == ["--revision", "v2"]
    with pytest.raises(dryfit.DryfitError, match="--revision would change the trace"):
        dryfit.memory(tmp_path / "saved", revision="v3")
    for command, options in ((dryfit.profile, {}), (dryfit.split, {"parts": 2}), (dryfit.weights.plan, {})):
        with pytest.raises(dryfit.DryfitError, match="no branch, tag or commit 'unknown'"):
            command("team/small", revision="unknown", **options)


def test_only_a_hub_id_has_a_revision(config_file, tmp_path):
    with pytest.raises(dryfit.DryfitError, match="Drop it, or name openai-community/gpt2"):
        dryfit.profile("gpt2", revision="v2")
    with pytest.raises(dryfit.DryfitError, match="is not one"):
        dryfit.profile(config_file(LLAMA), revision="v2")
    with pytest.raises(dryfit.DryfitError, match="is not one"):
        dryfit.weights.pack(config_file(LLAMA), tmp_path / "cache", quant="q4f16_1", revision="v2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": (torch.eye(4).to_sparse(),)}, "sparse or nested"),
        ({"input": "999999999999x999999999999x4"}, "could not be prepared"),
        ({"input": "7x4", "seq": 9}, "no axis of 9 tokens"),
        ({"input": "7x4", "seq": 7, "gpu": "t4", "find_max_seq": True}, "fixed shapes"),
        ({"input": "4", "loss": "ce"}, "takes a function"),
        ({"input": "4", "loss": nn.MSELoss()}, "The loss raised"),
    ],
)
def test_inputs_and_losses_that_cannot_be_used(options, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.memory(linear(4, 4), **options)


@pytest.mark.parametrize(
    ("build", "mode", "note"),
    [
        (lambda: nn.Embedding(9, 4, sparse=True), "train", "counted as dense"),
        (lambda: nn.EmbeddingBag(9, 4, sparse=True), "train", "counted as dense"),
        (lambda: torch.compile(nn.Embedding(9, 4)), "infer", "estimated as eager"),
        (lambda: torch.export.export(nn.Embedding(9, 4), (torch.ones(1, 3, dtype=torch.int64),)).module(), "infer", ""),
    ],
)
def test_sparse_compiled_and_exported_modules(build, mode, note):
    profile = dryfit.profile(build(), seq=3, mode=mode)
    assert (profile.params, profile.uncounted_ops) == (36, {})
    assert note in " ".join(profile.assumptions)


def test_importing_a_model_file_fetches_no_kernel(config_file, monkeypatch):
    """GPT-Neo's file looks for flash attention on the Hub as it is imported."""
    kernels, asked = pytest.importorskip("kernels"), []
    monkeypatch.setattr(kernels, "get_kernel", lambda name, **_: asked.append(name))
    settings = {"model_type": "gpt_neo", "hidden_size": 32, "num_layers": 2, "attention_types": [[["global"], 2]]}
    assert dryfit.profile(config_file(settings), seq=4).forward_flops > 0
    assert asked == []
