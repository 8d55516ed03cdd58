"""Dry-runs scripts in many styles, each in a process of its own, and says which give an answer.

    ./run python benchmarks/run_scripts.py [--only PATTERN]

Each file in benchmarks/scripts names its flags on a line that starts with "Options:". One whose library is missing is
listed as skipped.
"""

import argparse
import csv
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
KEYS = ("steps", "params", "trainable_params", "peak_allocated_bytes", "growth_bytes_per_step", "step_seconds")


def dry_run(script: Path) -> dict[str, object]:
    options = re.search(r"^Options: (.*)", script.read_text(), re.MULTILINE)[1]
    command = [sys.executable, "-m", "dryfit", "run", "--json", str(script), *shlex.split(options)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        left = [path.name for path in Path(folder).iterdir()]
    row: dict[str, object] = {"script": script.name, "options": options}
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", done.stderr if done.returncode else ""):
        return row | {"outcome": f"skipped, without {missing[1]}"}
    if done.returncode or left:
        return row | {"outcome": f"left {left}" if left else done.stderr.strip().splitlines()[-1][:200]}
    result = json.loads(done.stdout)
    return row | {"outcome": "answered"} | {key: round(result[key], 4) for key in KEYS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="a pattern of file names; the results file is then left alone")
    only = parser.parse_args().only
    rows = []
    for script in sorted((HERE / "scripts").glob("*.py")):
        if re.search(only or "", script.name):
            rows.append(dry_run(script))
            print(*rows[-1].values(), sep=" | ", flush=True)
    if not only:
        with (HERE / "results/run_scripts.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["script", "options", "outcome", *KEYS], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
