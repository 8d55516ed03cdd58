"""What dryfit does where an older transformers differs. benchmarks/floor.py tries the real one."""

import pytest
from small_models import TINY_LLAMA
from transformers.models.mamba import modeling_mamba
from transformers.quantizers import quantizers_utils

import dryfit

MAMBA = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 32}


def test_scans_without_seams_name_the_version_that_has_them(config_file, monkeypatch):
    monkeypatch.delattr(modeling_mamba, "use_kernel_func_from_hub_with_fallback", raising=False)
    assert "transformers 5.15" in " ".join(dryfit.profile(config_file(MAMBA), seq=4, no_cache=True).warnings)
    monkeypatch.setattr("dryfit._capture.log.MAX_TRACE_OPS", 500)
    with pytest.raises(dryfit.DryfitError, match=r"limit of a trace.*transformers 5\.15"):
        dryfit.profile(config_file(MAMBA), seq=512, no_cache=True)


def test_a_skip_list_matches_by_prefix_where_transformers_does(config_file, monkeypatch):
    def weight_bytes(skipped):
        settings = TINY_LLAMA | {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": [skipped]}}
        return dryfit.profile(config_file(settings), seq=4, no_cache=True).param_bytes

    monkeypatch.setattr(quantizers_utils, "should_convert_module", lambda name, skips: not name.startswith(*skips))
    by_name = weight_bytes("model.layers.0.mlp.gate_proj")
    assert weight_bytes("model.layers.0.mlp.gate") == weight_bytes("model.*.0.mlp.gate") == by_name
    assert weight_bytes("model.layers.0.mlp.other") < by_name
