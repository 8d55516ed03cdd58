"""Options take numbers as people write them, and values by the names that trainers use."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dryfit
from dryfit._console.command import options_of
from dryfit._workload.mesh import parse_degrees
from dryfit._workload.workload import OPTIONS, validated

TRACE = Path(__file__).parent / "stored/v1/trace.json"


def plans(name, value):
    return options_of(dryfit.plan).own[name].validated(value)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *(("10B", 1e10), ("500M", 5e8), ("50k", 5e4), ("1.5T", 1.5e12), ("1e9", 1e9), ("1.1b", 1.1e9)),
        *(("1_000", 1e3), ("1,000,000", 1e6), ("2 billion", 2e9), (".5M", 5e5)),
    ],
)
def test_quantities(text, number):
    assert plans("tokens", text) == plans("samples", text) == number


@given(st.floats(1e-3, 1e20))
def test_a_number_means_what_it_does_in_python(number):
    assert {plans("tokens", form) for form in (number, repr(number), f"{number:,}", f"{number:_}")} == {number}


@pytest.mark.parametrize("text", ["1,5B", "10GB", "$5", "B", "", "nan", "1e999", "0k", "-1M", "1,00"])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(dryfit.DryfitError, match="--tokens cannot be"):
        plans("tokens", text)


def test_dollars():
    assert {plans("budget", text) for text in ("$1,500", "1500", "$1.5k", "1500 USD", 1500)} == {1500}
    with pytest.raises(dryfit.DryfitError, match="US dollars"):
        plans("budget", "€500")
    with pytest.raises(dryfit.DryfitError, match=r"leave out the \$"):
        plans("budget", "00")  # what a shell makes of $500


def test_a_length_of_8k_is_8192():
    assert [validated("seq", text) for text in ("8k", "1.5K", "1M", "8,192", "8000")] == [8192, 1536, 2**20, 8192, 8000]
    for name, text in (("seq", "0.1k"), ("batch", "8k")):
        with pytest.raises(dryfit.DryfitError, match="cannot be"):
            validated(name, text)


def test_the_command_line_reads_them_as_python_does(cli):
    done = cli("plan", TRACE, "--gpu", "l4", "--max-gpus", 1, "--samples", "50k", "--budget", "$500", "--json")
    assert json.loads(done.stdout) == dryfit.plan(TRACE, gpu="l4", max_gpus=1, samples=5e4, budget=500).to_dict()
    done = cli("memory", TRACE, "--optimizer", "adamw_torch_fused", "--json")
    assert json.loads(done.stdout) == dryfit.memory(TRACE, optimizer="adamw-fused").to_dict()


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("attention", "flash_attention_2", "sdpa"),
        ("optimizer", "adamw_torch", "adamw"),
        ("optimizer", "adamw_bnb_8bit", "adamw-8bit"),
        ("precision", "bf16-mixed", "amp-bf16"),
        ("precision", "16-mixed", "amp-fp16"),
        ("precision", "BF16", "bf16"),
        ("precision", torch.bfloat16, "bf16"),
        ("quant", "4bit", "nf4"),
        ("quant", "Q4F16_1", "q4f16_1"),
        ("lora_targets", ["all_linear"], ("all-linear",)),
        ("lora_targets", "q_proj,Up_Proj", ("q_proj", "Up_Proj")),
        ("parallel", "FSDP2=4,tp=2", "fsdp=4,tensor=2"),
    ],
)
def test_a_trainers_name_becomes_ours(name, theirs, ours):
    assert validated(name, theirs) == ours


@pytest.mark.parametrize(
    ("name", "theirs", "nearest"),
    [("optimizer", "adamw_torch_8bit", "adamw-8bit"), ("precision", "16", "amp-fp16 or fp16"), ("quant", "fp4", "nf4")],
)
def test_a_near_equivalent_is_refused_with_the_nearest_named(name, theirs, nearest):
    with pytest.raises(dryfit.DryfitError, match=f"cannot be '{theirs}'.*{nearest}"):
        validated(name, theirs)


def test_every_synonym_leads_to_a_real_value_and_no_real_value_is_refused():
    for name, declared in OPTIONS.items():
        assert [validated(name, choice) for choice in declared.choices] == list(declared.choices)
        for value, names in declared.option.synonyms.same.items() if declared.option.synonyms else ():
            assert {validated(name, synonym) for synonym in names.split()} == {validated(name, value)}
            assert name != "parallel" or parse_degrees(value)
