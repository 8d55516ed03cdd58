"""A trainer's config file is read as that trainer reads it. The expected values come from the trainers' sources."""

import json
import tomllib
from pathlib import Path

import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import dryfit
from dryfit import DryfitError
from dryfit._base.errors import ModelError
from dryfit._commands.plan.size import AskedSize, size_of
from dryfit._models.architectures import known_config, torchtitan_config
from dryfit._predict.session import ModelSession
from dryfit._predict.strategy import Strategy
from dryfit._runtime.real_run import REAL_RUN
from dryfit._trainer_configs.config_file import parse_config
from dryfit._trainer_configs.reading import understood
from dryfit._trainer_configs.schemas import schema_of
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import Mesh

TINY = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 128}
TINY |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
HEADS = {"num_key_value_heads": 2, "head_dim": 16}
AXOLOTL = "base_model: tiny\n"
TRL = "model_name_or_path: tiny\ndataset_name: someone/chats\n"
FACTORY = "model_name_or_path: tiny\nstage: sft\n"
TITAN = '[model]\nname = "llama3"\nflavor = "debugmodel"\n'
QLORA = AXOLOTL + "adapter: qlora\nload_in_4bit: true\nlora_r: 8\nlora_dropout: 0.1\ngradient_checkpointing: true\n"
FSDP = "fsdp_config:\n  offload_params: true\n"
TRL_FSDP1 = TRL + "use_peft: true\nfsdp: true\nfsdp_config: {version: 1}\n"
ZERO3 = {
    "bf16": {"enabled": "auto"},
    "train_batch_size": "auto",
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 2e8},
}
ACCELERATE = "distributed_type: FSDP\nmixed_precision: bf16\nnum_processes: 16\nnum_machines: 4\nfsdp_config:\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with a model in it, and a Hub that has none."""

    def unreachable(repository, *_):
        raise ModelError(f"{repository} is gated. Accept its terms.")

    monkeypatch.setattr("dryfit._models.repository.fetch_file", unreachable)
    monkeypatch.chdir(tmp_path)
    write("tiny/config.json", TINY)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def read(content, **flags):
    name = "c.json" if isinstance(content, dict) else "c.toml" if content.startswith("[model]") else "c.yml"
    return ModelSession(write(name, content), None, None, None, flags)


def check(session, **expected):
    assert {name: getattr(session.workload, name) for name in expected} == expected


# fmt: off
READINGS = {
    "axolotl's defaults": (AXOLOTL, {}, {"trainer": "axolotl", "batch": 1, "seq": 512, "precision": "bf16"}),
    "bf16 auto on an old card": (AXOLOTL + "bf16: auto", {"gpu": "t4"}, {"precision": "fp16"}),
    "axolotl in 32 bits": (AXOLOTL + "bf16: false\ntf32: no", {}, {"precision": "fp32"}),
    "axolotl's total batch": (AXOLOTL + "micro_batch_size: 2\nbatch_size: 16", {}, {"batch": 2, "accumulate": 8}),
    "QLoRA with offload": (
        QLORA + FSDP, {"gpus": 2},
        {"quant": "nf4-double", "precision": "bf16", "parallel": "fsdp", "offload": ("optimizer", "weights")},
    ),
    "FSDP upcasts what trains": (AXOLOTL + FSDP, {}, {"precision": "amp-bf16"}),
    "FSDP1's list": (AXOLOTL + "fsdp: [shard_grad_op, auto_wrap]", {}, {"parallel": "fsdp", "keep_gathered": True}),
    "degrees give the count": (
        AXOLOTL + FSDP + "dp_shard_size: 2\ntensor_parallel_size: 2", {}, {"gpus": 4, "parallel": "fsdp=2,tensor=2"},
    ),
    "more GPUs keep the degrees": (
        AXOLOTL + FSDP + "tensor_parallel_size: 2", {"gpus": 8}, {"gpus": 8, "parallel": "fsdp=4,tensor=2"},
    ),
    "Liger's plugin": (
        AXOLOTL + "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_rope: yes\nliger_cross_entropy: on", {},
        {"fused_kernels": True, "loss_kernel": "in-place"},
    ),
    "Liger without its plugin": (AXOLOTL + "liger_rope: true", {}, {"fused_kernels": False}),
    "an adapter offloads instead": (
        QLORA + "activation_offloading: true", {}, {"checkpointing": False, "offload": ("activations",)},
    ),
    "flags win": (
        QLORA + FSDP + "micro_batch_size: 4\nsample_packing: true",
        {"batch": 2, "checkpointing": False, "packing": False, "offload": "none", "quant": "none", "lora": "none"},
        {"batch": 2, "checkpointing": False, "packing": False, "offload": (), "quant": None, "lora_dropout": None},
    ),
    "another kind drops FSDP's offload": (AXOLOTL + FSDP, {"gpus": 2, "parallel": "ddp"}, {"offload": ()}),
    "ZeRO by flag has master weights": (AXOLOTL, {"gpus": 2, "parallel": "zero2"}, {"precision": "mixed-bf16"}),
    "inference keeps the model": (QLORA + FSDP, {"mode": "infer"}, {"quant": "nf4-double", "trainer": "plain"}),
    "YAML's numbers and anchors": (
        AXOLOTL + "sequence_len: 1e3\neval_batch_size: &b 3\nmicro_batch_size: *b\nadapter:\n<<: {lora_r: }", {},
        {"seq": 1000, "batch": 3, "lora": None},
    ),
    "TRL's defaults": (
        TRL, {}, {"trainer": "trl", "batch": 8, "seq": 1024, "precision": "amp-bf16", "checkpointing": True},
    ),
    "TRL's LoRA": (
        TRL + "use_peft: true\nload_in_4bit: true\ndtype: bfloat16", {},
        {"lora": 16, "lora_dropout": 0.05, "quant": "nf4", "precision": "bf16"},
    ),
    "TRL's old names": (TRL + "torch_dtype: bfloat16\nmax_seq_length: 64", {}, {"precision": "bf16", "seq": 64}),
    "TRL keeps its own loss": (TRL + "use_liger_kernel: true", {}, {"fused_kernels": True, "loss_kernel": "chunked"}),
    "TRL's preset": (TRL + "accelerate_config: zero2\nnum_processes: 4", {}, {"gpus": 4, "parallel": "zero2"}),
    "its single process": (TRL + "accelerate_config: single_gpu", {}, {"gpus": 1}),
    "DPO by its keys": (TRL + "beta: 0.1", {}, {"objective": "dpo"}),
    "GRPO by its keys": (
        TRL + "beta: 0.1\nnum_generations: 4\nmax_prompt_length: 32\nmax_completion_length: 64", {},
        {"objective": "grpo", "seq": 32, "new_tokens": 64},
    ),
    "Trainer keeps the checkpoint's dtype": (
        {"model_name_or_path": "tiny", "dataset_name": "x", "bf16": True, "use_liger_kernel": True}, {},
        {"trainer": "transformers", "precision": "bf16", "checkpointing": False, "loss_kernel": "fused-linear"},
    ),
    "every second block": (
        "model_name_or_path: tiny\ngradient_checkpointing: true\ngradient_checkpointing_kwargs: {every_n_layers: 2}",
        {}, {"trainer": "transformers", "checkpointing": False, "recompute": "every=2"},
    ),
    "--trainer decides": (TRL, {"trainer": "transformers"}, {"checkpointing": False}),
    "LLaMA-Factory's defaults": (
        FACTORY + "gradient_checkpointing: false", {},
        {"trainer": "llamafactory", "lora": 8, "lora_targets": ("all-linear",), "seq": 2048, "checkpointing": True},
    ),
    "its full training is fp32": (FACTORY + "finetuning_type: full\nbf16: true", {}, {"precision": "amp-bf16"}),
    "unless it is pure": (FACTORY + "finetuning_type: full\npure_bf16: true", {}, {"precision": "bf16", "lora": None}),
    "its pretraining packs": (FACTORY.replace("sft", "pt"), {}, {"packing": True}),
    "torchtitan's defaults": (
        TITAN, {"gpus": 8}, {"batch": 8, "recompute": "every=2", "precision": "mixed-bf16", "parallel": "fsdp"},
    ),
    "its global batch": (
        TITAN + "[training]\nlocal_batch_size = 2\nglobal_batch_size = 64\n[parallelism]\ntensor_parallel_degree = 2",
        {"gpus": 8}, {"accumulate": 8, "parallel": "fsdp=4,tensor=2", "sequence_parallel": True},
    ),
    "its pipeline cuts the batch": (
        TITAN + "[parallelism]\npipeline_parallel_degree = 2\npipeline_parallel_microbatch_size = 2", {"gpus": 4},
        {"batch": 2, "microbatches": 4, "keep_gathered": True},
    ),
    "fp8 needs a converter": (TITAN + '[quantize.linear.float8]\nrecipe_name = "rowwise"', {}, {"fp8": None}),
    "its old tables": (
        TITAN + 'converters = ["float8"]\n[training]\nbatch_size = 1\ncompile = true\n'
        '[activation_checkpoint]\nmode = "full"',
        {}, {"fp8": "tensorwise", "batch": 1, "compile": True, "checkpointing": True, "recompute": None},
    ),
}
# fmt: on


@pytest.mark.parametrize("case", READINGS)
def test_a_file_means_what_its_trainer_takes_it_to(case):
    content, flags, expected = READINGS[case]
    check(read(content, **flags), **expected)


def test_a_trainer_without_a_file_has_the_defaults_that_its_options_bring():
    def session(**flags):
        return ModelSession("tiny", None, None, None, flags)

    check(session(trainer="llamafactory"), lora=None, lora_targets=(), precision="amp-bf16")
    check(session(trainer="trl", lora=4), lora_dropout=0.05)
    check(session(trainer="axolotl", parallel="zero2", gpus=2), precision="mixed-bf16")
    check(session(trainer="axolotl", parallel="fsdp", gpus=2, precision="bf16"), precision="bf16")
    adapted = session(trainer="llamafactory", lora=4).workload
    assert (adapted.lora_targets, adapted.precision) == (("all-linear",), "bf16")
    assert "amp-bf16" in adapted.replace(precision="amp-bf16").flags()


def test_a_named_deepspeed_file_is_found_from_the_configs_project():
    write("project/ds/zero3.json", ZERO3)
    main = write("project/recipes/a.yml", AXOLOTL + "deepspeed: ds/zero3.json")
    session = ModelSession(main, None, None, None, {"gpus": 4})
    check(session, parallel="zero3", precision="mixed-bf16")
    habits = UpdateHabits.of(session.workload)
    assert (habits.reduce_bucket_size, habits.max_live_parameters) == ("auto", 200_000_000)
    assert [file.kind for file in session.config.files] == ["main", "deepspeed"]


def test_a_missing_deepspeed_file_can_be_replaced():
    content = AXOLOTL + "deepspeed: deepspeed_configs/zero2.json"
    with pytest.raises(DryfitError, match=r"deepspeed_configs/zero2\.json.*--config"):
        read(content)
    check(read(content, config=write("other.json", ZERO3)), parallel="zero3")
    assert "was not found" in read(content, parallel="zero2").warnings[0]


def test_companions_go_with_an_ordinary_model():
    batches = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4, "fp16": {"enabled": True}}
    zero2 = write("ds.json", batches | {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    session = ModelSession("tiny", None, None, None, {"config": zero2, "gpus": 4})
    check(session, trainer="plain", batch=4, accumulate=4, precision="mixed-fp16", offload=("optimizer",))

    launcher = write("acc.yaml", ACCELERATE + "  fsdp_sharding_strategy: HYBRID_SHARD")
    session = ModelSession("gpt2", None, None, None, {"config": [launcher, write("c.yml", TRL)]})
    check(session, model="gpt2", trainer="trl", gpus=16, gpus_per_node=4, parallel="fsdp=4,ddp=4")
    assert FsdpHabits.of(session.workload).fsdp_version == 1


@pytest.mark.parametrize(
    ("content", "is_old"),
    [
        (QLORA + "fsdp: [full_shard]", True),
        (QLORA + "fsdp: [full_shard]\ngradient_checkpointing_kwargs: {use_reentrant: false}", False),
        (QLORA + FSDP, False),
        (TRL_FSDP1 + "gradient_checkpointing: true\ngradient_checkpointing_kwargs: {use_reentrant: true}", True),
        (TRL_FSDP1 + "activation_checkpointing: true\nactivation_checkpointing_kwargs: {use_reentrant: true}", False),
    ],
)
def test_old_recipes_for_fsdp1_have_their_units_inside_the_checkpoints(content, is_old):
    assert FsdpHabits.of(read(content, gpus=2).workload).fsdp_inside_checkpoints == is_old


def test_grpos_generation_batch_counts_all_gpus():
    session = read(TRL + "per_device_train_batch_size: 4\nnum_generations: 4\ngeneration_batch_size: 48", gpus=2)
    assert ObjectiveHabits.of(session.workload).steps_per_generation == 6


def test_keys_that_matter_are_named_and_harmless_ones_are_not():
    harmless = "learning_rate: 2e-5\nwandb_project:\nspecial_tokens: {pad_token: x}\npeft_use_dora: false\n"
    assert read(QLORA + harmless + "trust_remote_code: true\ntorch_compile_mode: default").warnings == []
    more = (
        "peft_use_dora: true\noptimizer: lion_8bit\nmicro_batchsize: 2\nlora_r: 4\nfsdp_config: {ofload_params: true}"
    )
    warnings = "\n".join(read(QLORA + more).warnings)
    for expected in ("peft_use_dora: true is not", "optimizer: lion_8bit is not", "lora_r twice"):
        assert expected in warnings
    assert "Did you mean micro_batch_size?" in warnings
    assert "Did you mean fsdp_config.offload_params?" in warnings


def test_every_key_of_the_installed_trainer_is_sorted():
    from transformers import Seq2SeqTrainingArguments

    names = [name for name, field in Seq2SeqTrainingArguments.__dataclass_fields__.items() if field.init]
    assert [name for name in names if not schema_of("transformers").knows(name)] == []


def test_a_search_keeps_what_changes_the_learning():
    session = read(QLORA + FSDP + "micro_batch_size: 2\ngradient_accumulation_steps: 4", gpus=2)
    assert session.pinned >= {"seq", "lora", "quant", "precision", "optimizer", "objective", "gpus"}
    assert not session.pinned & {"batch", "accumulate", "checkpointing", "parallel", "offload", "loss_kernel"}
    assert global_batch(session) == 16
    assert global_batch(read(TITAN + "[training]\nlocal_batch_size = 2")) == 16  # on one whole machine
    assert global_batch(read(TITAN + "[training]\nlocal_batch_size = 2\nglobal_batch_size = 64")) == 64


def global_batch(session):
    asked = AskedSize(None, 1000, None, None, has_budget=False, has_deadline=False)
    return size_of(asked, session, session.workload.without({"gpus", "parallel", "accumulate"})).global_batch


def test_a_search_gives_each_kind_of_sharding_its_own_precision():
    base = read(AXOLOTL).workload
    meshes = [Mesh(replicate=2), Mesh(shard=2, sharding="fsdp"), Mesh(shard=2, sharding="zero2")]
    precisions = [Strategy(mesh, False, 1, 1).applied_to(base).precision for mesh in meshes]
    assert precisions == ["bf16", "amp-bf16", "mixed-bf16"]


def test_a_result_and_a_trace_reopen_without_their_files(cli):
    main = write("c.yml", AXOLOTL + "sequence_len: 16\ndeepspeed: ds.json")
    write("ds.json", ZERO3)
    result = dryfit.memory(main, gpus=2, output="result.json")
    dryfit.trace(main, gpus=2, output="saved.trace")
    with pytest.raises(DryfitError, match="is an input"):
        dryfit.memory(main, output="ds.json")
    Path(main).unlink()
    Path("ds.json").unlink()
    assert dryfit.memory("saved.trace").peak_allocated_bytes == result.peak_allocated_bytes
    again = json.loads(cli("memory", "tiny", *result.workload.flags(), "--json").stdout)
    assert again["peak_reserved_bytes"] == result.peak_reserved_bytes
    assert "--parallel zero3" in cli("show", "result.json").stdout


def test_whole_modules_train_beside_the_adapters():
    content = AXOLOTL + "adapter: lora\nlora_r: 2\nsequence_len: 8\nlora_target_modules: [q_proj]\n"
    counts = dryfit.profile(write("c.yml", content + "lora_modules_to_save: [embed_tokens, lm_head]"))
    assert counts.trainable_params == 2 * (2 * 2 * 32) + 2 * 128 * 32


def test_flash_attention_is_fused_even_in_a_model_without_sdpa():
    write("tiny/config.json", TINY | {"model_type": "gpt_oss", "architectures": None, "num_local_experts": 4} | HEADS)
    trace = dryfit.trace(write("c.yml", AXOLOTL + "sequence_len: 8\nflash_attention: true"))
    assert any("scaled_dot_product" in op.kernel.name for op in trace.ops)


def test_local_data_is_read_and_other_data_is_left_alone():
    write("rows.jsonl", "\n".join(json.dumps({"input_ids": [1] * length}) for length in (5, 9, 20)))
    check(read(AXOLOTL + "datasets: [{path: rows.jsonl}]"), data="rows.jsonl")
    check(read(AXOLOTL + "datasets: [{path: rows.jsonl}]", data="none"), data=None)
    write("data/dataset_info.json", {"mine": {"file_name": "../rows.jsonl"}})
    check(read(FACTORY + "dataset: mine"), data="data/../rows.jsonl")
    remote = read(TRL)
    assert remote.workload.data is None
    assert "someone/chats" in remote.assumptions[-1]
    unreadable = read(AXOLOTL + f"datasets: [{{path: {write('odd.jsonl', '{')}}}]")
    assert unreadable.workload.data is None
    assert "odd.jsonl" in unreadable.warnings[-1]


def test_a_known_architecture_stands_in_only_for_its_own_shapes():
    session = read("base_model: meta-llama/Meta-Llama-3.1-8B-Instruct")
    assert session.spec.content["intermediate_size"] == 14336
    assert "stands in" in session.spec.warnings[0]
    assert [known_config(name) for name in ("a/llama-3-8b-bnb-4bit", "a/Llama-3.2-11B-Vision", "a/qwen3")] == [None] * 3


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (torchtitan_config("llama3/405B"), 405_853_388_800),
        (known_config("Qwen/Qwen2.5-0.5B")[1], 494_032_768),
        (known_config("Qwen/Qwen2.5-1.5B")[1], 1_543_714_304),
        (known_config("Qwen/Qwen2.5-3B")[1], 3_085_938_688),
        (known_config("Qwen/Qwen2.5-7B")[1], 7_615_616_512),
        (known_config("Qwen/Qwen2.5-14B")[1], 14_770_033_664),
        (known_config("Qwen/Qwen2.5-32B")[1], 32_763_876_352),
        (known_config("Qwen/Qwen2.5-72B")[1], 72_706_203_648),
        (known_config("meta-llama/Llama-2-70b-hf")[1], 68_976_648_192),
    ],
)
def test_the_architectures_have_their_published_sizes(config, published):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    biases = width + 2 * keys if config["model_type"] == "qwen2" else 0
    block = width * (2 * width + 2 * keys + 3 * config["intermediate_size"] + 2) + biases
    embeddings = config["vocab_size"] * width * (1 if config.get("tie_word_embeddings") else 2)
    assert layers * block + embeddings + width == published


ALIAS_BOMB = AXOLOTL + "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
REFUSALS = {
    "alias bomb": (ALIAS_BOMB, "limit of 20,000 values"),
    "alias in itself": (AXOLOTL + "a: &a [*a]", "limit of 32 levels"),
    "deep YAML": (AXOLOTL + "a: " + "[" * 100_000, "limit of 32 levels"),
    "deep TOML": (TITAN + "a = " + "[" * 100_000, "limit of 32 levels"),
    "long TOML key": (TITAN + "a." * 100_000 + "b = 1", "limit of 32 levels"),
    "large": (AXOLOTL + "#" * 2**18, "limit of 256 KiB"),
    "Python's tags": (AXOLOTL + "a: !!python/object/apply:os.mkdir [made]", "not valid YAML at line 2"),
    "a factory as the model": ("base_model: os:getcwd", "no such folder"),
    "itself as the model": ("base_model: c.yml", "is no model"),
    "two documents": (AXOLOTL + "---\n" + AXOLOTL, "2 YAML documents"),
    "a list": ("- a\n- b", "holds no keys"),
    "something else": ("services:\n  web: {image: x}", "--trainer"),
    "no model": ("stage: sft\ncutoff_len: 8", "names no model in model_name_or_path"),
    "a gated model": ("base_model: someone/secret", "is gated.*--config c.yml"),
    "accelerate's": (ACCELERATE, "is an accelerate config.*--config c.yml"),
    "DeepSpeed's": (ZERO3, "is a DeepSpeed config.*--config c.json"),
    "a bad count": (AXOLOTL + "micro_batch_size: two", "c.yml: micro_batch_size cannot be two"),
    "a switch as a count": (AXOLOTL + "sequence_len: yes", "sequence_len cannot be true"),
    "both engines": (AXOLOTL + FSDP + "deepspeed: {zero_optimization: {stage: 2}}", "Keep one"),
    "an unknown flavor": (TITAN.replace("debugmodel", "9B"), "has the flavors 8B"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_file_is_refused_with_its_cause(case):
    content, message = REFUSALS[case]
    with pytest.raises(DryfitError, match=message):
        read(content)


def test_a_real_run_says_what_it_leaves_out():
    main = write("c.yml", QLORA + "sequence_len: 8")
    with pytest.raises(DryfitError, match=r"--measure runs dryfit's own loop.*axolotl"):
        dryfit.memory(main, measure=True)
    bench = ModelSession(main, None, None, None, {}, REAL_RUN)
    assert (bench.workload.lora, bench.workload.quant) == (8, None)
    assert "--quant nf4-double --trainer axolotl" in bench.warnings[0]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["auto", "", "1e9", "cpu", "no"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "size", "enabled"]), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("kind", ["axolotl", "trl", "llamafactory", "torchtitan", "deepspeed", "accelerate"])
@settings(max_examples=15)
@given(data=st.data())
def test_any_values_are_understood_or_refused(kind, data):
    paths = st.sampled_from(sorted(schema_of(kind).exact | schema_of(kind).tables)[:: data.draw(st.integers(1, 3))])
    keys = {"zero_optimization": {}} if kind == "deepspeed" else {"num_machines": 1} if kind == "accelerate" else {}
    for path, value in data.draw(st.dictionaries(paths, VALUES, min_size=1, max_size=6)).items():
        table, _, name = path.partition(".")
        keys[table] = {name: value} if name else value
    try:
        file = parse_config(Path("c.yml"), yaml.safe_dump(keys))
        config = understood(kind if kind not in ("deepspeed", "accelerate") else "trl", [file])
    except DryfitError as error:
        assert "\n" not in str(error)
    else:
        assert all("\n" not in warning for warning in config.warnings)


def test_the_three_formats_agree():
    keys = tomllib.loads(TITAN + "[training]\nseq_len = 64\n[compile]\nenable = true")
    texts = {"a.toml": tomlkit.dumps(keys), "a.yaml": yaml.safe_dump(keys), "a.json": json.dumps(keys), "a": TITAN}
    workloads = [ModelSession(write(*each), None, None, None, {}).workload for each in texts.items()]
    assert workloads[0] == workloads[1] == workloads[2] != workloads[3]
    assert (workloads[0].seq, workloads[0].loss_kernel, workloads[3].trainer) == (64, "compiled", "torchtitan")
