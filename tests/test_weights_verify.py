"""Every kind of fault is named, in manifests of every age."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from weight_fixtures import cache, llama, saved_llama, small_pieces  # noqa: F401
from weight_reference import edit_json

from dryfit import DryfitError, weights


def edit_manifests(cache, change):
    for name in ("tensor-cache.json", "ndarray-cache.json"):
        edit_json(cache / name, change)


def crowded(manifest):
    return max(manifest["records"], key=lambda shard: len(shard["records"]))["records"]


def kinds(cache, **options):
    return {problem.kind for problem in weights.verify(cache, **options).problems}


def test_every_bad_shard_is_named_at_once(cli, cache):
    assert cli("weights", "verify", cache).exit_code == 0
    shards = [cache / f"params_shard_{number}.bin" for number in range(5)]
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    shards[2].write_bytes(shards[2].read_bytes()[::-1])
    shards[3].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    shards[4].write_bytes(shards[4].read_bytes() + b"\n")
    run = cli("weights", "verify", cache, "--json")
    found = [(problem["file"], problem["kind"]) for problem in json.loads(run.stdout)["problems"]]
    expected = zip(
        (shard.name for shard in shards), ("missing", "truncated", "md5", "lfs-pointer", "size"), strict=True
    )
    assert (run.exit_code, found) == (1, list(expected))
    assert "git lfs pull" in cli("weights", "verify", cache).stdout


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m: crowded(m)[1].update(byteOffset=crowded(m)[1]["byteOffset"] - 1), {"overlap"}),
        (lambda m: crowded(m)[-1].update(byteOffset=crowded(m)[-1]["byteOffset"] + 1), {"overrun"}),
        (lambda m: crowded(m)[0].update(nbytes=2), {"record"}),
        (lambda m: crowded(m)[0].pop("format"), {"record"}),
        (lambda m: crowded(m)[0].update(dtype="posit"), {"record", "config"}),
        (lambda m: crowded(m)[0].update(shape=[2**40, 2**40]), {"record", "config"}),
        (lambda m: crowded(m)[0].update(name=crowded(m)[1]["name"]), {"repeat", "config"}),
        (lambda m: crowded(m).pop(), {"manifest", "config"}),
        (lambda m: m["records"].append(m["records"][0]), {"repeat", "manifest"}),
        (lambda m: m["records"][0].update(format="zip"), {"manifest"}),
        (lambda m: m["records"][0].update(dataPath="."), {"missing"}),
        (lambda m: m["records"][0].update(md5sum=m["records"][0]["md5sum"].upper(), note="extra"), set()),
    ],
)
def test_faulty_records(cache, change, expected):
    edit_manifests(cache, change)
    assert kinds(cache) == expected


@pytest.mark.parametrize("path", ["../cache/params_shard_0.bin", "/x.bin", "a/../../b", "..\\b", "C:b", "%2E%2e/b", ""])
def test_a_path_that_leaves_the_folder_is_never_opened(cache, path):
    edit_manifests(cache, lambda manifest: manifest["records"][0].update(dataPath=path))
    result = weights.verify(cache)
    assert [problem.kind for problem in result.problems] == ["path"]
    assert result.hashed_shard_count == result.shard_count - 1


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        (lambda chat: chat["model_config"].update(num_hidden_layers=3), "model.layers.2.mlp.down_proj.q_weight"),
        (lambda chat: chat["model_config"].update(tie_word_embeddings=True), "lm_head.q_scale"),
        (lambda chat: chat["model_config"].update(vocab_size=7), "model.embed_tokens.q_weight"),
        (lambda chat: chat.update(quantization="q4f16_0"), "lm_head.q_weight"),
        (lambda chat: chat.update(model_type="phi3", quantization="q4f32_1"), "lm_head.q_weight"),
        (lambda chat: chat.update(vocab_size=7), None),
    ],
)
def test_records_that_disagree_with_the_config(cache, change, tensor):
    edit_json(cache / "mlc-chat-config.json", change)
    assert ("config", tensor) in [(problem.kind, problem.tensor) for problem in weights.verify(cache).problems]


def test_the_two_manifests_must_agree(cache):
    edit_json(cache / "ndarray-cache.json", lambda manifest: manifest["records"].pop())
    assert [problem.file for problem in weights.verify(cache).problems] == ["ndarray-cache.json"]


def test_an_unknown_family_is_sound_but_not_unpacked_and_odd_stops_are_noticed(tmp_path, cache):
    edit_json(cache / "mlc-chat-config.json", lambda chat: chat.update(model_type="phi3", eos_token_id=[50, 51]))
    result = weights.verify(cache)
    assert result.ok
    assert "not of phi3" in result.assumptions[0]
    assert "stops on the token ids [2]" in result.warnings[0]
    with pytest.raises(DryfitError, match="not of phi3"):
        weights.unpack(cache, tmp_path / "restored")


def test_a_cache_of_2023_takes_its_config_from_the_model(tmp_path, llama):
    old = tmp_path / "old"
    weights.pack(llama, old, quant="q3f16_0", legacy=True)
    for name in ("tensor-cache.json", "dryfit-origin.json"):
        (old / name).unlink()
    (old / "mlc-chat-config.json").write_text('{"conv_template": "vicuna_v1.1", "model_lib": "mine"}')
    edit_json(old / "ndarray-cache.json", lambda manifest: manifest["records"][0].pop("md5sum"))
    result = weights.verify(old)
    assert (result.ok, result.hashed_shard_count, len(result.warnings)) == (True, 0, 2)
    assert kinds(old, model="gpt2") == {"config"}
    with pytest.raises(DryfitError, match="--model"):
        weights.unpack(old, tmp_path / "restored")
    assert weights.unpack(old, tmp_path / "restored", model=llama).workload.quant == "q3f16_0"


def test_the_first_form_of_manifest(tmp_path):
    entries = [{"name": n, "shape": [3, 2], "dtype": "float32", "dataPath": n, "format": "f32-to-bf16"} for n in "ab"]
    (tmp_path / "ndarray-cache.json").write_text(json.dumps(entries))
    (tmp_path / "a").write_bytes(bytes(12))
    (tmp_path / "b").write_bytes(bytes(11))
    assert [(problem.file, problem.kind) for problem in weights.verify(tmp_path).problems] == [("b", "truncated")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(cache, encoding):
    for path in cache.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert weights.verify(cache).ok


@pytest.mark.parametrize("text", ["", "{", "7", '{"records": [{}]}', "version https://git-lfs.github.com/spec/v1"])
def test_an_unreadable_manifest_is_bad_input(cli, tmp_path, text):
    (tmp_path / "tensor-cache.json").write_text(text)
    run = cli("weights", "verify", tmp_path)
    assert (run.exit_code, run.stderr.count("\n"), "tensor-cache.json" in run.stderr) == (2, 1, True)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10)), min_size=1, max_size=6))
def test_overlaps_and_overruns_are_those_of_the_bytes(tmp_path_factory, spans):
    folder = tmp_path_factory.mktemp("spans")
    records = [
        {"name": str(number), "shape": [size], "dtype": "uint8", "format": "raw", "nbytes": size, "byteOffset": start}
        for number, (start, size) in enumerate(spans)
    ]
    (folder / "tensor-cache.json").write_text(
        json.dumps({"records": [{"dataPath": "a", "nbytes": 32, "records": records}]})
    )
    used = [byte for start, size in spans for byte in range(start, start + size)]
    found = kinds(folder)
    assert ("overlap" in found, "overrun" in found) == (len(set(used)) < len(used), max(used, default=0) >= 32)


def test_names_from_a_manifest_stay_text(cli, tmp_path, cache):
    edit_manifests(cache, lambda manifest: manifest["records"][0].update(dataPath="=1<b>[red]\x1b[2J"))
    assert r"=1<b>[red]\x1b[2J" in cli("weights", "verify", cache, "-o", tmp_path / "out.html").stdout
    assert "<b>" not in (tmp_path / "out.html").read_text()
    weights.verify(cache, output=tmp_path / "out.csv")
    assert "'=1<b>" in (tmp_path / "out.csv").read_text()
