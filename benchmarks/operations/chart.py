"""The table as charts: of every row against its baseline and the roofline, and of each group against its baselines."""

import statistics

from benchmarks.operations import table

_COLOUR, _FAILED_COLOUR = "#4a6fa5", "#b3261e"
_LONGEST = 3.5
"""Longer bars are cut, and keep their labels."""


def draw(gpu, records, path):
    from matplotlib.figure import Figure

    lines = [line for group, members in table.by_group(records).items() for line in (group, *members)]
    figure = Figure(figsize=(11, 1.6 + 0.2 * len(lines)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for y, record in enumerate(lines):
        if isinstance(record, str):
            continue
        for panel, name in zip(panels, ("ratio", "roofline"), strict=True):
            if name in record:
                panel.barh(
                    y, min(record[name], _LONGEST), 0.7, color=_FAILED_COLOUR if "failure" in record else _COLOUR
                )
                panel.text(1.01, y, f"{record[name]:.2f}", va="center", size=7, transform=panel.get_yaxis_transform())
    panels[0].set_yticks(range(len(lines)), [x if isinstance(x, str) else x["case"] for x in lines], size=7)
    for label, line in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if isinstance(line, str) else "normal")
    panels[0].set_ylim(len(lines), -1)
    for panel, title in zip(panels, ("Speed, as a multiple of the baseline's", "Share of the roofline"), strict=True):
        panel.axvline(1, color="#555555", linewidth=0.6)
        panel.set_title(title, size=9)
        panel.tick_params(left=False, labelsize=7)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"tiledsl.ops on {gpu}", size=10)
    _save(figure, path)


def draw_groups(gpu, records, path):
    """A bar for the geometric mean of each group's rows, and a line from the least of them to the greatest."""
    from matplotlib.figure import Figure

    groups = table.compared(records)
    figure = Figure(figsize=(8, 1.1 + 0.24 * len(groups)), layout="constrained")
    panel, labels = figure.subplots(), []
    for y, (group, members) in enumerate(groups.items()):
        ratios = [record["ratio"] for record in members]
        mean = statistics.geometric_mean(ratios)
        panel.barh(y, mean, 0.7, color=_COLOUR)
        panel.plot([min(ratios), max(ratios)], [y, y], color="black", linewidth=0.8, marker="|", markersize=4)
        panel.text(1.01, y, f"{mean:.2f}", va="center", size=8, transform=panel.get_yaxis_transform())
        labels.append(f"{group} ({statistics.mode(record['baseline'] for record in members)})")
    panel.set_yticks(range(len(labels)), labels)
    panel.set_ylim(len(labels), -1)
    panel.axvline(1, color="#555555", linewidth=0.6)
    panel.set_xlabel("Speed, as a multiple of the baseline's: geometric mean and range", size=8)
    panel.tick_params(left=False, labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"tiledsl.ops on {gpu}", size=9)
    _save(figure, path)


def _save(figure, path):
    import matplotlib

    # Text stays text, and the same records give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tiledsl"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
