"""Whatever lies in a model's folder or beside a manifest is read as transformers reads it, or refused by name."""

import json
import math
import os
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from weight_fixtures import cache, llama, saved_llama, small_pieces  # noqa: F401
from weight_reference import SETTINGS, contents, edit_json, save_model, save_tensors

from dryfit import DryfitError, weights
from dryfit._base.text_file import read_text
from dryfit._commands.weights.architecture import architecture_of
from dryfit._commands.weights.checkpoint import read_checkpoint, stays_inside

INDEX, CHAT, ORIGIN = "model.safetensors.index.json", "mlc-chat-config.json", "dryfit-origin.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
DAMAGED = [b"", b'{"a": {"b": 1}, "c', b"\x80\x00\xff", b'[{"a": 1}]', b"7", b'{"a": 1}\n{"a": 2}', b"[" * 10**5]
ODD_VALUES = [None, True, -2, 0, 1, 2**63, 10**30, 0.5, math.nan, math.inf, "", "36", "\ud800", [], [[]], {}, {"a": 1}]


def pack(model, **options):
    return weights.pack(model, model.parent / "packed", quant="q0f16", threads=1, force=True, **options)


def packed_json(model, name=CHAT):
    return json.loads((model.parent / "packed" / name).read_text(), parse_constant=pytest.fail)


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_refused(run, name):
    assert (run.exit_code, run.stderr.count("\n"), name in run.stderr) == (2, 1, True), run.stderr


@pytest.mark.parametrize(
    "name", [INDEX, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
)
def test_a_damaged_file_of_a_model(cli, tmp_path, llama, name):
    (llama / "model.safetensors").rename(llama / "part.safetensors")
    for content in (*DAMAGED, LFS_POINTER):
        (llama / name).write_bytes(content)
        assert_refused(cli("weights", "pack", llama, tmp_path / "packed", "--quant", "q0f16"), name)
    assert list(tmp_path.iterdir()) == [llama]


@pytest.mark.parametrize("name", [CHAT, ORIGIN])
def test_a_damaged_file_of_a_cache(cli, cache, name):
    for content in (*DAMAGED, LFS_POINTER):
        (cache / name).write_bytes(content)
        assert_refused(cli("weights", "verify", cache), name)


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json", "chat_template.jinja", "merges.txt"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("gone")])
def test_a_pipe_a_folder_or_a_broken_link_is_not_passed_over(llama, name, make):
    (llama / name).unlink(missing_ok=True)
    make(llama / name)
    with pytest.raises(DryfitError, match=name):
        pack(llama)


def test_a_pipe_for_a_manifest_is_not_opened(cache):
    for name in ("ndarray-cache.json", "tensor-cache.json"):
        (cache / name).unlink()
        os.mkfifo(cache / name)
        if name == "ndarray-cache.json":
            assert [problem.file for problem in weights.verify(cache).problems] == [name]
    with pytest.raises(DryfitError, match="is not a file"):
        weights.verify(cache)
    with pytest.raises(DryfitError, match="too long"):
        weights.verify("x" * 5000)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"vocab_size": "101"}, "vocab_size is '101'"),
        ("config.json", {"num_hidden_layers": True}, "num_hidden_layers is True"),
        ("config.json", {"num_attention_heads": 2**24, "head_dim": 2**24}, "num_attention_heads is 16777216"),
        ("config.json", {"num_key_value_heads": 4}, "4 key heads do not divide 6"),
        ("config.json", {"rms_norm_eps": {"__float__": "NaN"}}, "rms_norm_eps is nan"),
        ("config.json", {"eos_token_id": "</s>"}, "eos_token_id.0 is '</s>'"),
        ("config.json", {"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ("config.json", {"rope_parameters": {"rope_theta": -1}}, "rope_parameters.rope_theta is -1"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "llama3 needs factor"),
        ("config.json", {"transformers_weights": "../model.safetensors"}, "must name a file in that folder"),
        ("generation_config.json", {"temperature": -1}, "temperature"),
        ("generation_config.json", {"top_p": "0.9"}, "top_p"),
    ],
)
def test_a_setting_that_cannot_be_meant(llama, name, changes, message):
    edit_json(llama / name, lambda content: content.update(changes))
    with pytest.raises(DryfitError, match=f"{name}.*{message}"):
        pack(llama)


@pytest.mark.parametrize("model_type", SETTINGS)
def test_keys_of_other_families_count_as_in_transformers(model_type):
    strays = {"n_embd": 24, "hidden_size": 48, "n_inner": 7, "intermediate_size": 9, "head_dim": 4, "layers": 1}
    config = SETTINGS[model_type] | strays
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **config))
    found = architecture_of("model", config | {"model_type": model_type}).weights()
    parts = {part.name: math.prod(part.shape) for weight in found for part in weight.parts}
    assert parts == {name: parameter.numel() for name, parameter in model.named_parameters()}


def test_the_file_that_the_config_names_is_the_one_packed(tmp_path, llama):
    expected = pack(llama).shards
    (llama / "model.safetensors").rename(llama / "tuned.safetensors")
    save_tensors(llama, {"other": np.ones(2)})
    edit_json(llama / "config.json", lambda config: config.update(transformers_weights="tuned.safetensors"))
    assert pack(llama).shards == expected
    weights.unpack(tmp_path / "packed", tmp_path / "restored")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "restored").config.vocab_size == 101


def test_a_plain_cache_is_not_made_of_part_of_a_checkpoint(tmp_path):
    model = tmp_path / "model"
    save_model(model, "llama", shard_size="40KB")
    edit_json(model / INDEX, lambda index: index["weight_map"].update(extra=min(index["weight_map"].values())))
    with pytest.raises(DryfitError, match=r"lists extra, which model-00001-of-\d+\.safetensors lacks"):
        pack(model, keep_names=True)
    (model / INDEX).unlink()
    assert pack(model, keep_names=True).params
    min(model.glob("*.safetensors")).unlink()
    with pytest.raises(DryfitError, match="Fetch the others"):
        pack(model, keep_names=True)


@pytest.mark.parametrize("shape", [[0, 2**40, 2**40], [0, 2**63], [0] * 33, [-1], [1.5], "0"])
def test_a_shape_that_no_array_can_have(tmp_path, shape):
    write_header(tmp_path / "a.safetensors", {"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}})
    with pytest.raises(DryfitError, match=r"a\.safetensors does not hold what its header says"):
        pack(tmp_path / "a.safetensors", keep_names=True)


@pytest.mark.parametrize("path", [".\t./a", ".\n./a", " ../a", "a/../.. ", " /a"])
def test_a_path_that_leaves_the_folder_as_a_url(path):
    assert not stays_inside(path)


def test_infinity_in_a_config_survives_a_plain_cache(tmp_path, llama):
    limits = [0.0, {"__float__": "Infinity"}]
    edit_json(llama / "config.json", lambda config: config.update(time_step_limit=limits))
    pack(llama, keep_names=True)
    weights.unpack(tmp_path / "packed", tmp_path / "restored")
    assert packed_json(llama, ORIGIN)["config"]["time_step_limit"] == limits
    assert transformers.AutoConfig.from_pretrained(tmp_path / "restored").time_step_limit == [0, math.inf]


def test_the_default_of_several_chat_templates_and_a_byte_order_mark(tmp_path, llama):
    templates = [{"name": "tool_use", "template": "<|im_start|>"}, {"name": "default", "template": "<<SYS>>"}]
    text = json.dumps({"chat_template": templates})
    (llama / "tokenizer_config.json").write_text(text, encoding="utf-8-sig")
    pack(llama)
    assert packed_json(llama)["conv_template"]["name"] == "llama-2"
    assert (tmp_path / "packed" / "tokenizer_config.json").read_bytes() == text.encode()


def test_a_model_that_would_never_stop(llama):
    for name in ("config.json", "generation_config.json"):
        edit_json(llama / name, lambda content: content.pop("eos_token_id"))
    assert "answers never stop" in pack(llama).warnings[-1]


def test_a_chat_config_with_unusable_sizes_does_not_pass_for_sound(cli, cache):
    edit_json(cache / CHAT, lambda chat: chat["model_config"].update(hidden_size=-36))
    assert_refused(cli("weights", "verify", cache), f"{CHAT} is faulty (hidden_size is -36")


@pytest.mark.parametrize("changes", [{"model_type": "C64"}, {"model_type": []}, {"vocab_size": 7}])
def test_an_origin_that_describes_another_model(tmp_path, cache, changes):
    edit_json(cache / ORIGIN, lambda origin: origin["config"].update(changes))
    assert [(problem.file, problem.kind) for problem in weights.verify(cache).problems] == [(ORIGIN, "config")]
    with pytest.raises(DryfitError, match=ORIGIN):
        weights.unpack(cache, tmp_path / "restored")


def test_json_that_only_dryfit_would_read(llama, cache):
    for path in (cache / CHAT, llama / "generation_config.json"):
        path.write_text(f"```json\n{path.read_text()}\n```")
    assert f"Runtimes cannot read {CHAT}" in weights.verify(cache).warnings[0]
    with pytest.raises(DryfitError, match=r"generation_config\.json must hold one JSON object"):
        pack(llama)


def test_an_origin_from_a_newer_dryfit(cache):
    edit_json(cache / ORIGIN, lambda origin: origin.update(format_version=2, method="newer"))
    with pytest.raises(DryfitError, match="version 2, which is newer"):
        weights.verify(cache)


@pytest.mark.parametrize("where", ["dryfit._commands.weights.shards._write_block", "os.fsync", "shutil.copymode"])
def test_ctrl_c_changes_nothing(tmp_path, llama, cache, monkeypatch, request, where):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    weights.unpack(cache, tmp_path / "restored")
    before, pending = [contents(folder) for folder in sorted(tmp_path.iterdir())], []

    def press(*arguments):
        with suppress(IndexError):  # once, whichever thread comes first
            signal.raise_signal(pending.pop())

    monkeypatch.setattr(where, press)
    monkeypatch.setattr("dryfit._commands.weights.unpacking._save", press)
    pending.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        weights.pack(llama, cache, quant="q0f16", force=True)
    pending.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        weights.unpack(cache, tmp_path / "restored", force=True)
    assert [contents(folder) for folder in sorted(tmp_path.iterdir())] == before


def test_a_private_folder_stays_private(tmp_path, llama):
    (tmp_path / "packed").mkdir(mode=0o700)
    pack(llama)
    assert (tmp_path / "packed").stat().st_mode & 0o777 == 0o700


@pytest.fixture(scope="module")
def workshop(saved_llama, tmp_path_factory):
    """A model with a file of every kind, and a cache of it."""
    model = shutil.copytree(saved_llama, tmp_path_factory.mktemp("workshop") / "model")
    (model / "model.safetensors").rename(model / "part.safetensors")
    step = {"type": "Sequence", "steps": [{"type": "Metaspace", "prepend_scheme": "first"}]}
    for name, content in {
        INDEX: {"weight_map": {"lm_head.weight": "part.safetensors"}},
        "generation_config.json": {"temperature": 0.5, "top_p": 0.9, "eos_token_id": [2, 3]},
        "tokenizer.json": {"added_tokens": [{"id": 4, "content": "</s>"}], "pre_tokenizer": step, "decoder": step},
        "tokenizer_config.json": {"chat_template": [{"name": "default", "template": "<|user|>"}]},
    }.items():
        (model / name).write_text(json.dumps(content))
    weights.pack(model, model.parent / "cache", quant="q0f16")
    return model.parent


def places_in(content):
    for key in list(content) if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from places_in(content[key])


@pytest.mark.parametrize(
    "file",
    [f"model/{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")]
    + [f"model/{INDEX}", f"cache/{CHAT}", f"cache/{ORIGIN}"],
)
@settings(max_examples=20)
@given(place=st.integers(0, 1000), value=st.sampled_from(ODD_VALUES))
def test_any_value_anywhere_is_refused_or_gives_a_sound_result(workshop, file, place, value):
    path, original = workshop / file, (workshop / file).read_text()
    content = json.loads(original)
    places = list(places_in(content))
    holder, key = places[place % len(places)]
    holder[key] = value
    path.write_text(json.dumps(content))
    try:
        if path.parent.name == "model":
            result = pack(path.parent)
        else:
            result = weights.unpack(path.parent, workshop / "restored", force=True)
    except DryfitError as error:
        assert str(workshop) in str(error)
    else:
        if path.parent.name == "model":
            assert weights.verify(result.directory).ok
            assert packed_json(path.parent)["vocab_size"] == 101
        else:
            restored = json.loads((workshop / "restored" / "config.json").read_text())
            assert architecture_of("restored", restored).vocab_size == 101
    finally:
        path.write_text(original)


TENSORS = arrays.arrays(st.sampled_from(["u1", "i8", "f2", "f4"]), arrays.array_shapes(min_dims=0, min_side=0))


@given(
    st.dictionaries(st.text("ab.é", max_size=3), TENSORS, min_size=1, max_size=4), st.integers(0), st.binary(max_size=1)
)
def test_a_checkpoint_reads_as_in_the_library_even_with_a_byte_changed(workshop, tensors, place, byte):
    path, content = workshop / "any.safetensors", safetensors.numpy.save(tensors)
    place %= len(content)
    for written in (content, content[:place] + byte + content[place + 1 :]):
        path.write_bytes(written)
        try:
            expected = safetensors.numpy.load(written)
        except safetensors.SafetensorError:
            with pytest.raises(DryfitError, match=r"any\.safetensors"):
                read_checkpoint(path, workshop)
            continue
        found = {name: tensor.read() for name, tensor in read_checkpoint(path, workshop).items()}
        assert {n: (a.shape, a.tobytes()) for n, a in found.items()} == {
            n: (a.shape, a.tobytes()) for n, a in expected.items()
        }


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_a_text_is_read_whole_or_refused(workshop, text, encoding):
    (workshop / "text.txt").write_bytes(text.encode(encoding))
    if text.strip() and "\0" not in text:
        assert read_text(workshop / "text.txt").split() == text.split()
    else:
        with pytest.raises(DryfitError, match=r"text\.txt is (empty|binary)"):
            read_text(workshop / "text.txt")
