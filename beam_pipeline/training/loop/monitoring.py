"""Shows how a training run goes: its speed, and a plot of its history."""

import io
import math
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from beam_pipeline.progress import duration

_PANELS_PER_ROW = 3


@dataclass
class Throughput:
    """Running totals over some training steps, from which their speed is derived."""

    steps: int = 0
    seconds: float = 0
    # The part of `seconds` in which the devices waited for input.
    waited: float = 0
    # The sum of the steps' losses.
    loss: float = 0

    def add(self, steps: int, seconds: float, waited: float, loss: float) -> None:
        """Adds the totals of further steps."""
        self.steps += steps
        self.seconds += seconds
        self.waited += waited
        self.loss += loss

    def figures(self, batch_size: int) -> dict[str, float]:
        """Returns the mean loss, the images per second and the share of time spent waiting."""
        return {
            "step_loss": self.loss / self.steps,
            "images_per_second": self.steps * batch_size / self.seconds,
            "input_wait": self.waited / self.seconds,
        }

    def describe(self, batch_size: int, steps_left: int, other_seconds: float) -> str:
        """Returns the speed, and the time that the run still needs, as text for a progress line.

        `other_seconds` is the time still needed for other work than steps, such as validation.
        """
        figures = self.figures(batch_size)
        rate = figures["images_per_second"]
        decimals = 0 if rate > 10 else 1
        text = (
            f"{rate:,.{decimals}f} images a second, {figures['input_wait']:.0%} waiting for input"
        )
        if steps_left:
            seconds_left = steps_left * self.seconds / self.steps + other_seconds
            text += f", {duration(seconds_left)} left"
        return text


def draw_curves(history: dict[str, list[float]]) -> bytes:
    """Returns a PNG with a panel for each metric, which shows training and validation by epoch."""
    metric_names = [name.removeprefix("val_") for name in history]
    panel_names = list(dict.fromkeys(["loss", *metric_names]))
    columns = min(_PANELS_PER_ROW, len(panel_names))
    rows = math.ceil(len(panel_names) / _PANELS_PER_ROW)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for position, name in enumerate(panel_names, start=1):
        panel = figure.add_subplot(rows, columns, position, title=name, xlabel="epoch")
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            values = history.get(key)
            if values:
                panel.plot(range(1, len(values) + 1), values, ".-", label=label, color=colour)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
        panel.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
