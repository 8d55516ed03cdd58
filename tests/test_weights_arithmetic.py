"""The compiled kernels, against numpy's float16 and a plain quantizer."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from weight_reference import assert_same_bits, quantize, read_records, save_tensors, through_bfloat16

from dryfit import DryfitError, weights
from dryfit._commands.weights.kernels import quantize_kernel

GROUPED = ("q4f16_1", "q3f16_1", "q4f32_1")


def packed(folder, matrix, quant, method="mlc"):
    source = save_tensors(folder / "source", {"weight": matrix})
    weights.pack(source, folder / "cache", quant=quant, method=method, keep_names=True, force=True)
    return read_records(folder / "cache")


def restored(folder, matrix, quant, method):
    packed(folder, matrix, quant, method)
    weights.unpack(folder / "cache", folder / "restored", force=True)
    return safetensors.numpy.load_file(folder / "restored" / "model.safetensors")["weight"].astype(np.float64)


def every(dtype, limit):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values[values.float().abs() < limit]


def test_casts_round_as_numpy_and_torch_do_at_every_tie(tmp_path):
    halves = every(torch.float16, 65504).float().sort().values.numpy()
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 1e6), np.nextafter(ties, -1e6), [65519.99, -1e-30]])
    values = values.astype(np.float32)
    assert_same_bits(packed(tmp_path, values, "q0f16"), {"weight": values.astype(np.float16)})
    assert_same_bits(packed(tmp_path, values, "q0f32"), {"weight": through_bfloat16(values)})


def test_bfloat16_truncates_next_to_the_limit_as_tvm_does(tmp_path):
    largest = np.finfo(np.float32).max
    assert packed(tmp_path, np.array([largest, -largest]), "q0f32")["weight"].view(np.uint32).tolist() == [
        0x7F7F0000,
        0xFF7F0000,
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_cast_and_quantized_exactly(tmp_path, dtype):
    values = every(dtype, 65504)
    matrix = values[: len(values) // 160 * 160].reshape(-1, 160)
    assert_same_bits(packed(tmp_path, values, "q0f16"), {"weight": values.float().numpy().astype(np.float16)})
    for quant in ("q4f16_1", "q3f16_1"):
        words, scales, _ = quantize(matrix.float().numpy(), quant)
        assert_same_bits(packed(tmp_path, matrix, quant), {"q_weight": words, "q_scale": scales})


@st.composite
def matrices(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.integers(1, 20)), draw(st.integers(1, 130))
    values = random.standard_t(4, shape) if draw(st.booleans()) else random.integers(-28, 29, shape) / 4  # with ties
    values *= 10.0 ** draw(st.integers(-9, 2)) * (random.random(shape) < draw(st.sampled_from([0.02, 1])))
    return values.astype(np.float32)


@given(matrices(), st.sampled_from(GROUPED))
def test_the_mlc_method_equals_the_plain_arithmetic(tmp_path_factory, matrix, quant):
    folder = tmp_path_factory.mktemp("exact")
    words, scales, values = quantize(matrix, quant)
    assert np.array_equal(restored(folder, matrix, quant, "mlc"), values)
    assert_same_bits(read_records(folder / "cache"), {"q_weight": words, "q_scale": scales})


@pytest.mark.parametrize("method", ["mlc", "refined"])
def test_the_plainest_processor_gives_the_same_bits(tmp_path, monkeypatch, method):
    matrix = np.random.default_rng(0).standard_normal((64, 400)).astype(np.float16)
    here = packed(tmp_path, matrix, "q3f16_1", method)
    monkeypatch.setattr("dryfit._commands.weights.vectors.host_processor", lambda: ("generic", ""))
    monkeypatch.setattr("dryfit._commands.weights.encoding.quantize_kernel", quantize_kernel.__wrapped__)
    assert_same_bits(packed(tmp_path, matrix, "q3f16_1", method), here)


def test_a_group_worked_by_hand(tmp_path):
    records = packed(tmp_path, np.array([[7, -7, 0, 0.5, 1.5, 2.5, -0.5, 3, 1], [0] * 9], np.float32), "q4f16_1")
    # Halves go to the even code. The padding and a group of zeros are code 0.
    assert records["q_weight"].tolist() == [[0xA6A8870E, 0x8, 0, 0], [0, 0, 0, 0]]
    assert records["q_scale"].tolist() == [[1], [0]]


@pytest.mark.parametrize("quant", GROUPED)
@pytest.mark.parametrize("size", [1e-4, 0.02, 1000])
def test_refining_loses_less(tmp_path, quant, size):
    matrix = (np.random.default_rng(0).standard_t(6, (64, 333)) * size).astype(np.float32)
    mlc, refined = (np.linalg.norm(restored(tmp_path, matrix, quant, method) - matrix) for method in ("mlc", "refined"))
    assert refined < 0.92 * mlc


@pytest.mark.parametrize("quant", GROUPED)
def test_refining_keeps_zeros_constants_and_extremes(tmp_path, quant):
    largest = 65504 if "f16" in quant else 3e38
    matrix = np.array([[0, 0, 0], [-2, -2, -2], [largest, 0, 0], [-largest, 0, 0], [largest, largest * 0.95, 0]], "f4")
    np.testing.assert_allclose(restored(tmp_path, matrix, quant, "refined"), matrix, rtol=0.06)


def test_a_value_that_mlcs_rounding_would_make_infinite_is_refused(tmp_path):
    with pytest.raises(DryfitError, match="Drop --method mlc"):
        packed(tmp_path, np.array([[65504, 1]], np.float32), "q4f16_1")
