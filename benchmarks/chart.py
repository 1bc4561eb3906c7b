"""Draws the headline results as docs/throughput.svg."""

import json

from benchmarks import harness

_WORKLOAD_NAMES = ("one new node, 32 in flight", "256 new nodes", "256 stored ids")


def draw_chart() -> None:
    results = json.loads((harness.WORK_DIRECTORY / "results.json").read_text())
    parts = []
    y = 52
    for shape, title in ("reddit", "Reddit shape"), ("arxiv", "arXiv shape"):
        for workload_name in _WORKLOAD_NAMES:
            row = results[f"{shape}, {workload_name}"]
            parts.append(f'<text x="10" y="{y + 20}">{title}, {workload_name}</text>')
            for side, name, color in ("ours", "sageserve", "#0072b2"), ("pyg", "PyG", "#9aa0a6"):
                width = 300 * row[f"{side}_per_s"] / row["ours_per_s"]
                parts.append(f'<rect x="280" y="{y}" width="{width:.0f}" height="14" fill="{color}"/>')
                parts.append(f'<text x="{286 + width:.0f}" y="{y + 12}">{name} {row[f"{side}_per_s"]:,}</text>')
                y += 17
            y += 12
    heading = "Nodes a second through gRPC: one core, warm cache, two mean layers of 256. Each pair has its own scale."
    (harness.ROOT / "docs/throughput.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {y}" font-family="sans-serif" font-size="13">\n'
        f'<rect width="740" height="{y}" fill="white"/>\n<text x="10" y="26">{heading}</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
