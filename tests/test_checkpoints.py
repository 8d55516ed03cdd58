"""A saved model is sized as `from_pretrained` loads it, and is checked against its weights' headers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_models import MINI_LLAMA, MINI_MOE, MINI_T5, real_model, use_hub

import dryfit
from dryfit._capture.sources.load import load_source
from dryfit._models.find_model import find_model


def saved(folder, settings, dtype=torch.float32, **options):
    real_model(settings).to(dtype).save_pretrained(folder, **options)
    return folder


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in settings.items() if value is not None})
    )


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in change(tensors).items()}, folder / "model.safetensors")


def assert_sized_as_loaded(folder, precision=None):
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    dtype = {None: "auto", "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    weights = list(model_class.from_pretrained(folder, dtype=dtype).parameters())
    profile = dryfit.profile(folder, seq=4, precision=precision)
    assert (profile.params, profile.param_bytes) == (sum(w.numel() for w in weights), sum(w.nbytes for w in weights))
    assert profile.warnings == []
    return profile


def warnings_of(model):
    return " ".join(load_source(find_model(model), None).warnings)


def test_a_dtype_that_only_the_headers_state(tmp_path):
    edit_config(saved(tmp_path, MINI_LLAMA, torch.bfloat16, max_shard_size="10KB"), dtype=None)
    assert assert_sized_as_loaded(tmp_path).workload.precision == "bf16"


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_dtype_that_only_a_nested_config_states(config_file, key):
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = {"model_type": "llava", "text_config": MINI_LLAMA | {key: "bfloat16"}, "vision_config": vision}
    model = load_source(find_model(config_file(settings)), None).model
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("stored", "precision"), [(torch.float16, None), (torch.float32, "fp16"), (torch.half, "bf16")]
)
def test_modules_that_stay_in_fp32(tmp_path, stored, precision):
    profile = assert_sized_as_loaded(saved(tmp_path, MINI_T5, stored), precision)
    kept = 0 if precision == "bf16" else 2 * 16 * 32  # T5 keeps each `wo` wide, in fp16 alone
    assert profile.param_bytes == 2 * profile.params + 2 * kept


@pytest.mark.parametrize("settings", [MINI_T5, MINI_LLAMA | {"tie_word_embeddings": True}], ids=["t5", "llama"])
def test_a_stored_head_is_tied_only_if_it_is_a_copy(tmp_path, settings):
    tied = assert_sized_as_loaded(saved(tmp_path, settings)).params
    table = real_model(settings).get_input_embeddings().weight
    name = "shared.weight" if settings is MINI_T5 else "model.embed_tokens.weight"
    edit_weights(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors[name]})
    assert assert_sized_as_loaded(tmp_path).params == tied
    edit_weights(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors[name] + 1})  # the same header
    assert assert_sized_as_loaded(tmp_path).params == tied + table.numel()


def test_without_weights_the_config_says_whether_t5_is_tied(config_file, tmp_path):
    untied = dryfit.profile(config_file(MINI_T5 | {"tie_word_embeddings": False}), seq=4).params
    edit_config(saved(tmp_path, MINI_T5), tie_word_embeddings=False)
    assert untied == assert_sized_as_loaded(tmp_path).params + 64 * 16


def test_tensors_that_the_model_lacks_or_shapes_otherwise_are_named(tmp_path):
    assert warnings_of(saved(tmp_path, MINI_MOE)) == ""  # each expert is stored apart, and fused on load
    edit_weights(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.zeros(10, 25)})
    assert "1,000 bytes that Qwen3MoeForCausalLM lacks, and that are not counted: mtp.fc.weight" in warnings_of(
        tmp_path
    )
    edit_config(tmp_path, vocab_size=80, moe_intermediate_size=4, num_hidden_layers=3)
    for text in ("lm_head.weight is 64x16, not 80x16", "has 512 elements, not 256", "has no model.layers.2."):
        assert text in warnings_of(tmp_path)


def test_layers_that_transformers_skips_on_purpose_are_named(tmp_path):
    edit_config(saved(tmp_path, MINI_T5), architectures=["T5EncoderModel"])
    assert "skips on purpose, and that are not counted: decoder." in warnings_of(tmp_path)


def test_old_names_and_quantized_tensors_raise_no_alarm(tmp_path):
    def packed(tensors):
        kept = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if "_proj" not in name}
        layers = [name.removesuffix("weight") for name in tensors if "_proj" in name]
        parts = {layer + part: torch.zeros(2, 2) for layer in layers for part in ("qweight", "scales")}
        return kept | parts | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(4)}

    edit_weights(saved(tmp_path, MINI_MOE), packed)
    assert "qweight" in warnings_of(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    assert warnings_of(tmp_path) == ""


def test_a_damaged_shard_is_named_and_the_answer_stands(tmp_path):
    whole = dryfit.profile(saved(tmp_path, MINI_LLAMA, max_shard_size="10KB"), seq=4)
    shard = max(tmp_path.glob("*.safetensors"))
    content = shard.read_bytes()
    for damaged, cause in [
        (content[:-1], "is cut short, at"),
        (content[:20], "is cut short, or"),
        (content[:8] + b"[" + content[9:], "has a damaged header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ]:
        shard.write_bytes(damaged)
        assert f"{shard.name} {cause}" in warnings_of(tmp_path)
    shard.unlink()
    profile = dryfit.profile(tmp_path, seq=4)
    assert profile.params == whole.params
    assert [f"{shard.name} is missing" in warning for warning in profile.warnings] == [True]
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "lies outside" in warnings_of(tmp_path)


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Serves a folder as the Hub's team/model. It yields the folder, and each request for weights as a range."""
    folder, ranges = tmp_path / "served", []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, status = folder / self.path.rpartition("/")[2], 200
            body = path.read_bytes() if path.exists() else b""
            if path.suffix == ".safetensors":
                ranges.append(self.headers["Range"])
                first, last = map(int, ranges[-1].removeprefix("bytes=").split("-"))
                body, status = body[first : last + 1], 503 if (folder / "down").exists() else 206
            self.send_response(status if path.exists() else 404)
            for name, value in {
                "ETag": f'"{path.stem}"',
                "X-Repo-Commit": "c" * 40,
                "Content-Length": len(body),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    use_hub(monkeypatch, server.server_port, tmp_path / "hub")
    monkeypatch.setenv("DRYFIT_CACHE_DIR", str(tmp_path / "cache"))
    yield folder, ranges
    server.shutdown()


def test_headers_on_the_hub_are_read_once_and_a_failure_stops_nothing(served, monkeypatch):
    folder, ranges = served
    edit_weights(saved(folder, MINI_T5), lambda tensors: tensors | {"lm_head.weight": tensors["shared.weight"] + 1})
    (folder / "down").touch()
    assert "model.safetensors could not be read (HTTP 503)" in warnings_of("team/model")
    (folder / "down").unlink()
    profile, requests = dryfit.profile("team/model", seq=4), len(ranges)
    assert (profile.params, profile.warnings) == (dryfit.profile(folder, seq=4).params, [])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert dryfit.profile("team/model", seq=4) == profile
    assert dryfit.profile("team/model", seq=5).params == profile.params
    assert len(ranges) == requests


def test_an_emitted_job_has_the_commit_and_the_untied_head(served, tmp_path):
    settings = MINI_LLAMA | {"tie_word_embeddings": True}
    edit_weights(saved(served[0], settings), lambda tensors: tensors | {"lm_head.weight": torch.zeros(64, 16)})
    flags = {"seq": 8, "gpu": "l4", "gpus": 1, "batch": 1, "lora": 2, "lora_targets": r".*\.1\.mlp\.up_proj"}
    dryfit.plan("team/model", tokens="1M", emit=tmp_path / "job", **flags)
    job = json.loads((tmp_path / "job" / "job.json").read_text())
    assert (job["revision"], job["untied"]) == ("c" * 40, ["lm_head.weight"])
    assert (job["lora_targets"], job["trained_parameters"]) == (flags["lora_targets"], 2 * (16 + 32))
