"""Prints the JSON lines of one suite of measure.py as a Markdown table, and draws a chart.

python report.py RESULTS.jsonl... [--subject ferrite] [--chart chart.png]
"""

import argparse
import statistics
from collections import defaultdict

from matplotlib.figure import Figure

from score import Row, case_of, read, speedups


def column_of(row: Row) -> str:
    return row["backend"] + (" static" if row.get("dynamic") is False else "")


def is_subject(row: Row, subject: str) -> bool:
    return row["backend"].partition(":")[0] == subject


def print_table(rows: list[Row], subject: str, ratios: dict[str, float]) -> None:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        cells[case_of(row)][f"{column_of(row)} µs"] = f"{row['us']:.1f}"
    for case, ratio in ratios.items():
        cells[case]["speed-up"] = f"{ratio:.2f}"
    for row in rows:
        if "copy_share" in row and is_subject(row, subject):
            cells[case_of(row)][f"{column_of(row)} / copy"] = f"{row['copy_share']:.0%}"
    for row in rows:
        if "error" in row and (row["backend"] == "eager" or is_subject(row, subject)):
            cells[case_of(row)][f"{column_of(row)} error"] = f"{row['error']:.1e}"

    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    first = max(map(len, cells))
    print(f"| {'case':{first}} | {' | '.join(columns)} |")
    print(f"|{'-' * (first + 2)}|{'|'.join('-' * (len(c) + 1) + ':' for c in columns)}|")
    for case, line in cells.items():
        figures = " | ".join(line.get(column, "").rjust(len(column)) for column in columns)
        print(f"| {case:{first}} | {figures} |")


def print_summary(rows: list[Row], subject: str, ratios: dict[str, float]) -> None:
    print()
    if ratios:
        geomean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(
            f"Over the fastest peer: geomean {geomean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"
        )
    shares = {
        case_of(r): r["copy_share"] for r in rows if "copy_share" in r and is_subject(r, subject)
    }
    if shares:
        median, worst = statistics.median(shares.values()), min(shares, key=shares.get)
        print(f"Of a copy's bandwidth: median {median:.0%}, worst {shares[worst]:.0%} ({worst})")


def speedup_chart(ratios: dict[str, float], subject: str) -> Figure:
    figure = Figure(figsize=(8, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel(f"speed-up of {subject} over the fastest peer")
    return figure


def bandwidth_chart(rows: list[Row]) -> Figure:
    curves: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        curves[row["case"]][row["backend"]][row["size"]] = 100 * row["copy_share"]
    lines = (len(curves) + 1) // 2
    figure = Figure(figsize=(10, 3 * lines), layout="constrained")
    for position, (case, backends) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(lines, 2, position)
        for backend, shares in backends.items():
            axes.plot(list(shares), list(shares.values()), marker="o", label=backend)
        axes.set_xscale("log", base=2)
        axes.set_ylim(bottom=0)
        axes.set(title=case, xlabel="row width", ylabel="% of a copy's bandwidth")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--subject", default="ferrite")
    parser.add_argument("--chart", help="the image file to write")
    options = parser.parse_args()
    rows = read(options.results)
    if len({row["suite"] for row in rows}) != 1:
        parser.error("give the results of exactly one suite")
    if not any(row["backend"] == "eager" for row in rows):
        parser.error("the results must include eager, whose error is the standard")
    ratios: dict[str, float] = {}
    try:
        ratios = speedups(options.subject, rows)
    finally:  # a wrong result scores nothing, but its table still helps to find the fault
        print_table(rows, options.subject, ratios)
        print_summary(rows, options.subject, ratios)
    if options.chart:
        by_width = rows[0]["suite"] == "widths"
        chart = bandwidth_chart(rows) if by_width else speedup_chart(ratios, options.subject)
        chart.savefig(options.chart, dpi=120)


if __name__ == "__main__":
    main()
