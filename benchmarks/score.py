"""Turns the JSON lines of measure.py into speed-ups, above 1 where SUBJECT is faster.

    python score.py SUBJECT RESULTS.jsonl...

Each case is held against the fastest other backend. SUBJECT's fastest mode counts, and in a
sweep only its dynamic compilation does, against peers compiled for that exact size too.
A wrong result scores nothing: the error must be within twice eager's, or 1e-6.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def case_of(row: Row) -> str:
    return " ".join(str(row[key]) for key in ("case", "task", "size") if key in row)


def speedups(subject: str, rows: list[Row]) -> dict[str, float]:
    eager_error = {case_of(row): row.get("error") for row in rows if row["backend"] == "eager"}
    ours, peers = defaultdict(list), defaultdict(list)
    for row in rows:
        case = case_of(row)
        if row["backend"].partition(":")[0] != subject:
            peers[case].append(row["us"])
        elif "error" in row and not row["error"] <= max(2 * eager_error[case], 1e-6):
            raise SystemExit(f"{case}: error {row['error']} against eager's {eager_error[case]}")
        elif row.get("dynamic", True):
            ours[case].append(row["us"])
    if missing := peers.keys() - ours.keys():
        raise SystemExit(f"{subject} has no result for: {', '.join(sorted(missing))}")
    return {case: min(peers[case]) / min(times) for case, times in ours.items()}


def read(paths: list[str]) -> list[Row]:
    return [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]


if __name__ == "__main__":
    ratios = speedups(sys.argv[1], read(sys.argv[2:]))
    for label, ratio in ratios.items():
        print(f"{label:32}{ratio:8.2f}")
    geomean = statistics.geometric_mean(ratios.values())
    print(f"geomean {geomean:.2f}, worst {min(ratios.values()):.2f}")
