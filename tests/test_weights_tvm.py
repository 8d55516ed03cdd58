"""TVM's own loaders read what dryfit writes, and its own writer makes the same files of those arrays."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from weight_fixtures import small_pieces  # noqa: F401
from weight_reference import SCHEMES, assert_same_bits, contents, expected_records, read_records, save_model

from dryfit import weights
from dryfit._commands.weights.architecture import architecture_of
from dryfit._commands.weights.layout import lay_out
from dryfit._transform.cache_schemes import find_scheme


def test_tvm_reads_and_rewrites_every_scheme(tmp_path, small_pieces):
    model, results, expected = save_model(tmp_path / "model", "gpt2"), tmp_path / "results", {}
    architecture = architecture_of("model", model.config.to_dict())
    results.mkdir()
    cases = [(quant, "mlc", False) for quant in SCHEMES]
    for quant, method, legacy in [
        *cases,
        ("q4f16_1", "refined", False),
        ("q3f16_0", "mlc", True),
        ("q4f32_1", "mlc", True),
    ]:
        cache = tmp_path / f"{quant}-{method}-{legacy}"
        weights.pack(tmp_path / "model", cache, quant=quant, method=method, legacy=legacy)
        expected[cache] = expected_records(model, quant) if (quant, method, legacy) in cases else read_records(cache)
        layout = lay_out(architecture.weights(legacy=legacy), find_scheme(quant, legacy=legacy))
        (results / f"{cache.name}-order.json").write_text(json.dumps(list(layout.arrays)))
    subprocess.run([sys.executable, Path(__file__).with_name("weight_tvm.py"), results, *expected], check=True)

    for cache, records in expected.items():
        for loader in ("python", "old-name", "c++"):
            assert_same_bits(dict(np.load(results / f"{cache.name}-{loader}.npz")), records)
        ours, theirs = contents(cache), contents(results / cache.name)
        assert len(theirs) > 4
        for name, content in theirs.items():
            if name.endswith(".json"):
                assert json.loads(ours[name])["records"] == json.loads(content)["records"]
            else:
                assert ours[name] == content
        assert weights.verify(results / cache.name, model=tmp_path / "model").ok
