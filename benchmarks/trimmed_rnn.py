"""Times the uni-skip encoder padded, packed and trimmed, in one interleaved sweep.

python benchmarks/trimmed_rnn.py
"""

from pathlib import Path

import dryfit

RESULTS = Path(__file__).parent / "results/trimmed_rnn.csv"

if __name__ == "__main__":
    variants = ["padded", "packed", "trimmed"]
    bench = dryfit.bench(
        "uniskip", batch=32, variant=variants, null_fraction=[0, 0.5, 0.75], time_budget=4, output=RESULTS
    )
    rates = {(run.null_fraction, run.phase, run.variant): run.samples_per_second for run in bench.runs}
    for nulls, phase in dict.fromkeys(key[:2] for key in rates):
        padded, packed, trimmed = (rates[nulls, phase, variant] for variant in variants)
        print(f"{nulls:.0%} null, {phase}: {trimmed / padded:.2f} times padded, {trimmed / packed:.2f} times packed")
    print(bench.machine, *bench.warnings, sep="\n")
