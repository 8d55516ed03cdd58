"""Small files of each format that people bring, made up for the tests."""

import json

INFO = {
    "shapes": [[1, 0], [1, 0, 64], [1, 0, 64], [1, 0, 64], [1, 0, 500]],
    "flops": [100, 100, 100, 500],
    "times": [0.002, 0.001, 0.004, 0.003],
    "params": [40, 10, 10, 20],
}

STEP_MIB = [0.0, 1.5, 4.25, 5.0, 9.75, 12.5, 10.25, 7.0, 6.5, 2.25]
MEMORY_MIB = [start + mib for start in (100.125, 300.125, 302.125, 304.125, 306.125) for mib in STEP_MIB]
MEMORY_LOG = "".join(f"{mib}\n" for mib in MEMORY_MIB)

BENCH_LOG = """Encoder benchmark (on GPU)
$ python plain.py
Setup : compile + forward/backward x 1
--- 6.5 seconds ---
Forward:
--- 1000 samples in 2.5 seconds (400.0 samples/s, 2500.0 microsec/samples) ---
Forward + Backward:
--- 1000 samples in 8.0 seconds (125.0 samples/s, 8000.0 microsec/samples) ---
$ python plain.py
Setup : compile + forward/backward x 1
--- 7.25 seconds ---
Forward:
--- 1000 samples in 2.0 seconds (500.0 samples/s, 2000.0 microsec/samples) ---
Forward + Backward:
--- 1000 samples in 10.0 seconds (100.0 samples/s, 10000.0 microsec/samples) ---
With skipping and 75% of the sequence is null
$ python skipping.py
Setup : compile + forward/backward x 1
--- 9.5 seconds ---
Forward:
--- 1000 samples in 0.5 seconds (2000.0 samples/s, 500.0 microsec/samples) ---
Forward + Backward:
--- 1000 samples in 4.0 seconds (250.0 samples/s, 4000.0 microsec/samples) ---
"""

THROUGHPUT = [
    {"name_gpu": "Card", "num_gpu": 1, "watt": 300, "price": 1500.5, "alpha": 100.25, "beta": 40},
    {"name_gpu": "2x Card", "num_gpu": 2, "watt": 600, "price": 3001, "alpha": 180.5, "beta": 35},
]
PRICES = [
    {"gpu": "H100", "gpus": 8, "usd_per_hour": 18.4, "provider": "ours"},
    {"gpu": "l4", "gpus": 1, "usd_per_hour": 0.55, "provider": "theirs"},
]
CARDS = [{"id": "mine", "like": "a10", "fp16_tflops": 70.5, "watts": 300}]


def _record(name, shape, dtype, offset):
    nbytes = shape[0] * (shape[1] if len(shape) > 1 else 1) * (4 if dtype == "uint32" else 2)
    return {"name": name, "shape": shape, "dtype": dtype, "format": "raw", "nbytes": nbytes, "byteOffset": offset}


# A 100 x 320 matrix in 4 bits, and a vector of 320.
MANIFEST = {
    "metadata": {"ParamSize": 3},
    "records": [
        {
            "dataPath": "params_shard_0.bin",
            "format": "raw-shard",
            "nbytes": 18_640,
            "records": [
                _record("table.q_weight", [100, 40], "uint32", 0),
                _record("table.q_scale", [100, 10], "float16", 16_000),
                _record("norm.weight", [320], "float16", 18_000),
            ],
        }
    ],
}


def as_csv(rows, delimiter=",", decimal="."):
    lines = [list(rows[0]), *([str(cell).replace(".", decimal) for cell in row.values()] for row in rows)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


TEXTS = {
    "info": json.dumps(INFO, indent=1),
    "memory": MEMORY_LOG,
    "bench": BENCH_LOG,
    "manifest": json.dumps(MANIFEST, indent=1),
    "throughput-json": json.dumps(THROUGHPUT),
    "throughput": as_csv(THROUGHPUT),
    "prices": as_csv(PRICES),
    "cards": as_csv(CARDS),
}


def figures(result):
    """All but what names the file or tells how it was read."""
    return {key: value for key, value in result.to_dict().items() if key not in ("workload", "assumptions")}
