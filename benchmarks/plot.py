"""Draws the results of `make bench`: a panel for each test, and in it each engine's best setting."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

Results = Mapping[int, Mapping[str, Mapping[str, list[float]]]]  # by bits, test and contestant

_COLOURS = {"kvpass": "#d1495b", "llama.cpp": "#00798c", "OpenVINO": "#edae49", "transformers": "#8d96a3"}
_COLUMNS = 3


def draw(results: Results, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvpass", "font.size": 9}
    tests = list(next(iter(results.values())))
    rows = -(-len(tests) // _COLUMNS)
    figure, panels = plt.subplots(rows, _COLUMNS, figsize=(9.6, 0.6 + 1.7 * rows), layout="constrained")
    legend = {}
    for panel in panels.flat[len(tests) :]:
        panel.set_axis_off()
    for test, panel in zip(tests, panels.flat, strict=False):
        for group, of_width in enumerate(results.values()):
            best = _best_of_each_engine(of_width[test])
            for place, (engine, rate) in enumerate(best.items()):
                middle = group + 0.23 * (place - (len(best) - 1) / 2)
                legend[engine] = panel.bar(middle, rate, 0.21, color=_COLOURS[engine])
                panel.bar_label(legend[engine], fmt="%.0f", fontsize=7)
        panel.set(title=test, xticks=range(len(results)), xticklabels=[f"{bits} bits" for bits in results])
        panel.set_yticks([])
        panel.margins(y=0.12)
        panel.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"Tokens a second: {title}", fontsize=9)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _best_of_each_engine(rates: Mapping[str, list[float]]) -> dict[str, float]:
    of_engines = {e: [median(own) for name, own in rates.items() if name.startswith(e)] for e in _COLOURS}
    return {engine: max(medians) for engine, medians in of_engines.items() if medians}
