"""Draws the README's chart from the output of compare.py: python benchmarks/chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = json.loads(Path(sys.argv[1]).read_text())
contenders = results["contenders"]
workloads = list(contenders["nano_int8"]["rates"])
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nano", "font.family": "sans-serif", "font.size": 10})
figure, panels = plt.subplots(1, len(workloads), figsize=(10, 2.9), sharey=True, layout="constrained")
names = sorted((name for name in contenders if name != "memory limit"), key=lambda name: not name.startswith("nano"))
for panel, workload in zip(panels, workloads, strict=True):
    rates = [contenders[name]["rates"][workload] for name in names]
    medians = [rate["median"] for rate in rates]
    spread = [[rate["median"] - rate["low"] for rate in rates], [rate["high"] - rate["median"] for rate in rates]]
    colours = ["#2f6fb5" if name.startswith("nano") else "#b4bcc8" for name in names]
    panel.bar_label(panel.barh(names, medians, xerr=spread, color=colours, ecolor="#4a5566"), fmt="%.1f", padding=3)
    panel.set(title=workload, xticks=[], xlim=(0, 1.2 * max(rate["high"] for rate in rates)))
    panel.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].invert_yaxis()
figure.suptitle(f"{results['model']}, tokens a second (median and range)")
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
