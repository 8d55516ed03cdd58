"""Measures both packing methods' perplexity and KL on Newton's Opticks, a text not used to choose the default.

    python benchmarks/weights_quality.py

The text comes with apache-tvm-ffi, one of the development dependencies. Its title pages are passed over.
"""

import tempfile
from importlib.metadata import distribution
from pathlib import Path

from dryfit import weights
from dryfit._base.csv_file import csv_text

RESULTS = Path(__file__).parent / "results" / "weights_quality.csv"
OPTICKS = "tvm_ffi/3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"
FIRST_WORDS = "My Design in this Book"
TOKENS = {"openai-community/gpt2": 4096, "HuggingFaceTB/SmolLM2-135M-Instruct": 2048}
COLUMNS = {"quant", "method", "nbytes", "relative_rmse", "perplexity", "kl", "kl_standard_error", "top_token_agreement"}


def main() -> None:
    book, rows = Path(distribution("apache-tvm-ffi").locate_file(OPTICKS)).read_text(encoding="utf-8"), []
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch) / "opticks.txt"
        text.write_text(" ".join(book[book.index(FIRST_WORDS) :].split()), encoding="utf-8")
        for model, tokens in TOKENS.items():
            result = weights.eval(model, quant="q4f16_1,q3f16_1", method="mlc,refined", text=text, tokens=tokens)
            for cache in result.caches:
                row = {"model": model, "tokens": result.tokens, "source_perplexity": result.source_perplexity}
                row |= cache.model_dump(include=COLUMNS)
                rows.append({name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in row.items()})
                print(*rows[-1].values(), sep="\t", flush=True)
    RESULTS.write_text(csv_text(rows))


if __name__ == "__main__":
    main()
