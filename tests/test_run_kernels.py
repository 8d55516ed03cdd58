"""Dry runs of scripts that launch kernels of their own."""

import pytest
from forked_run import dry_run  # noqa: F401

import dryfit

MIB = 2**20
TRITON = """
import triton, triton.language as tl

@triton.jit
def put(place, value):
    tl.store(place, value)

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.heuristics({"EVEN": lambda given: given["BLOCK"] % 2 == 0})
@triton.jit
def pick(source, rows, target, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    row = tl.load(rows)
    place = target + row
    put(place, tl.load(source + row))

source, rows = torch.zeros(2**20, device="cuda"), torch.full((1,), 5, device="cuda")
"""


def warned(result, name):
    return any(name in warning for warning in result.warnings)


def test_a_triton_kernel_is_named_and_only_what_it_stores_becomes_unknown(dry_run):
    pytest.importorskip("triton")
    script = """
target = torch.zeros_like(source)
pick[lambda given: (given["BLOCK"],)](source, rows, target)
assert rows.item() == 5 and source[0].item() == 0 and target[0].item() != 0
"""
    assert warned(dry_run(TRITON + script), "triton.pick")


def test_a_triton_op_counts_its_temporaries(dry_run):
    pytest.importorskip("triton")
    script = """
@torch.library.triton_op("own::picked", mutates_args=())
def picked(source: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    scratch = torch.empty(2**21, device=source.device)
    torch.library.wrap_triton(pick)[(1,)](source, rows, scratch)
    return scratch.sum()

picked(source, rows)
"""
    result = dry_run(TRITON + script)
    assert warned(result, "triton.pick")
    assert result.peak_allocated_bytes == pytest.approx(12 * MIB, rel=0.01)


def test_compiled_kernels_are_named_and_their_results_guessed(dry_run):
    result = dry_run("""
        from torch.utils.cpp_extension import load_inline
        library = torch.library.Library("own", "FRAGMENT")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 1 / 0, "CUDA")
        built = load_inline("fast", "torch::Tensor thrice(torch::Tensor x);", "// CUDA", functions=["thrice"])
        x = torch.ones(2**20, device="cuda")
        kept = torch.ops.own.twice(x), built.thrice(x)
    """)
    assert warned(result, "own.twice") and warned(result, "fast.thrice")
    assert result.peak_allocated_bytes == 12 * MIB


def test_a_kernel_whose_result_cannot_be_guessed_is_a_limit(dry_run):
    with pytest.raises(dryfit.DryfitError, match=r"fast\.parts is compiled for the GPU.*limit of dryfit's"):
        dry_run("""
            from torch.utils.cpp_extension import load_inline
            built = load_inline("fast", "std::vector<at::Tensor> parts(at::Tensor x);", "// CUDA")
            built.parts(torch.ones(8, device="cuda"))
        """)


def test_emptying_the_cache_gives_free_segments_back(dry_run):
    script = "torch.ones(2**24, device='cuda')\n{}\ntorch.ones(2**25, device='cuda')"
    kept, emptied = (dry_run(script.format(line)) for line in ("", "torch.cuda.empty_cache()"))
    assert (kept.peak_reserved_bytes, emptied.peak_reserved_bytes) == (192 * MIB, 128 * MIB)
