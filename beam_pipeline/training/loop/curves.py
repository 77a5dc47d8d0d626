"""A picture of a run's history."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLUMNS = 3


def draw_curves(history: dict[str, list[float]]) -> bytes:
    """A PNG with a panel for each metric, where training and validation share one."""
    names = list(dict.fromkeys(["loss", *(name.removeprefix("val_") for name in history)]))
    columns, rows = min(_COLUMNS, len(names)), -(-len(names) // _COLUMNS)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, columns, place, title=name, xlabel="epoch")
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if values := history.get(key):
                panel.plot(range(1, len(values) + 1), values, ".-", label=label, color=colour)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
        panel.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
