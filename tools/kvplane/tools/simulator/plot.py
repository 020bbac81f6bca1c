"""Draws each class's latencies against its targets."""

from importlib.util import find_spec
from pathlib import Path

from kvplane.common.errors import UserError
from kvplane.tools.simulator.attainment import GOAL, Scoreboard
from kvplane.tools.traces.trace import NS_PER_S

_FORMATS = (".png", ".svg", ".pdf")
_AXES = ("time to the first token (s)", "mean time per later token (s)")


def check_plot(path: Path) -> None:
    """Find what would stop `draw`, before a long run and not after it."""
    if find_spec("matplotlib") is None:
        raise UserError(
            "--plot needs matplotlib. Install the `plot` extra: "
            'in the kvplane checkout, run pip install ".[plot]"'
        )
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"--plot is {path}. End the name with one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent}. Create it, or change --plot.")


def draw(scoreboard: Scoreboard, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    for index, targets in enumerate(scoreboard.classes):
        color = f"C{index}"
        targets_ns = (targets.ttft_ns, targets.tpot_ns)
        for panel, values_ns, target_ns in zip(
            panels, scoreboard.latencies_ns(index), targets_ns, strict=True
        ):
            panel.axvline(target_ns / NS_PER_S, color=color, linestyle="--", label=targets.name)
            if values_ns:
                panel.ecdf([ns / NS_PER_S for ns in values_ns], color=color)
    for panel, label in zip(panels, _AXES, strict=True):
        panel.axhline(float(GOAL), color="grey", linewidth=0.8)
        panel.set(xscale="log", xlabel=label, ylim=(0, 1.02))
    panels[0].set_ylabel("share of completed requests")
    figure.legend(
        *panels[0].get_legend_handles_labels(), title="targets", loc="outside right upper"
    )
    try:
        figure.savefig(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Change --plot.") from None
