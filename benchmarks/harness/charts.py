"""Draws the documentation's charts from the files of `tacit bench --json`. It needs matplotlib."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]

_DECODE_HEADINGS = {"Decode 832x480x81": "832x480, 81 frames", "Decode 1280x720x81": "1280x720, 81 frames"}
_BUDGET_ENDING = " within a budget"
_STOCK = "ComfyUI VAE.decode"
# Mid-tones on no background: each has a contrast of 3:1 or more on both white and GitHub's dark grey.
_INK, _BLUE, _TEAL, _ORANGE, _PURPLE = "#747c86", "#2f81f7", "#1b9e9e", "#d9701e", "#a371f7"
_BARS = {"Tacit": _BLUE, "Tacit, route sm80": _TEAL, _STOCK: _ORANGE}
_MARKS: dict[str, dict[str, Any]] = {
    "Tacit": {"color": _BLUE, "marker": "o", "markersize": 5},
    _STOCK: {"color": _ORANGE, "marker": "s", "markersize": 7, "linestyle": ""},
    "ComfyUI tiled, 256 px": {"color": _PURPLE, "marker": "D", "markersize": 6.5, "linestyle": ""},
}
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.08,
    "figure.titleweight": "bold",
    "font.size": 11,
    # Text stays text, which keeps the file small. The layout uses DejaVu Sans, which is wider than the others.
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.hashsalt": "tacit",
}


class Table(NamedTuple):
    title: str
    card: str
    rows: list[Row]


def _read_tables(paths: Sequence[Path]) -> list[Table]:
    """Where two files hold the same title, the later one counts."""
    tables: dict[str, Table] = {}
    for path in paths:
        try:
            report = json.loads(path.read_bytes())
            card = report["Machine"][0]["card"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SystemExit(f"Cannot read {path} as a file from `tacit bench --json`: {error!r}") from error
        tables |= {title: Table(title, card, rows) for title, rows in report.items()}
    return list(tables.values())


def _card_of(tables: Sequence[Table]) -> str:
    cards = sorted({table.card for table in tables})
    if len(cards) > 1:
        raise SystemExit(f"One chart would mix figures from {' and '.join(cards)}. Give files from one card.")
    return cards[0]


def _rows_of(table: Table, decoder: str) -> list[Row]:
    return [row for row in table.rows if row.get("decoder") == decoder and row.get("frames on", "host") == "host"]


def _draw_bars(axes: Axes, table: Table) -> None:
    rows = [row for decoder in _BARS for row in _rows_of(table, decoder)]
    names = [row["decoder"] for row in rows]
    bars = axes.barh(names, [row.get("seconds", 0) for row in rows], 0.7, color=[_BARS[name] for name in names])
    labels = [f"{row['seconds']:.2f} s, {row['peak GiB']:.1f} GiB" if "seconds" in row else row["note"] for row in rows]
    axes.bar_label(bars, labels, padding=5)
    axes.set_title(_DECODE_HEADINGS[table.title])
    axes.invert_yaxis()
    axes.margins(x=0.32)  # Room for the longest bar's label.
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines["bottom"].set_visible(False)


def _decode_chart(tables: Sequence[Table]) -> Figure:
    figure = Figure((7.6, 0.5 + 1.4 * len(tables)), layout="constrained")
    figure.suptitle(f"Wan 2.1 decode on {_card_of(tables)}: time and peak GPU memory", fontsize=11.5)
    for axes, table in zip(figure.subplots(len(tables), sharex=True, squeeze=False).flat, tables, strict=True):
        _draw_bars(axes, table)
    return figure


def _draw_time_against_memory(axes: Axes, table: Table) -> None:
    notes = []
    for decoder, mark in _MARKS.items():
        rows = _rows_of(table, decoder)
        if points := sorted((row["peak GiB"], row["seconds"]) for row in rows if "seconds" in row):
            axes.plot(*zip(*points, strict=True), label=decoder, **mark)
        for row in rows:
            if "seconds" not in row:
                budget = row.get("budget GiB", "none")
                notes.append(f"{decoder}{'' if budget == 'none' else f' in {budget} GiB'}: {row['note']}")
    axes.set_title(table.title.removesuffix(_BUDGET_ENDING))
    axes.set(xlabel="\n".join(["peak GPU memory, GiB", *notes]), ylabel="seconds")
    if axes.lines:
        axes.set(xlim=(0, 1.1 * axes.dataLim.xmax), ylim=(0, 1.12 * axes.dataLim.ymax))
    axes.grid(color=_INK, alpha=0.2)


def _budget_chart(tables: Sequence[Table]) -> Figure:
    columns, lines = min(len(tables), 2), (len(tables) + 1) // 2
    figure = Figure((7.6, 0.9 + 2.8 * lines), layout="constrained")
    figure.suptitle(f"Decode time against memory on {_card_of(tables)}", fontsize=11.5)
    for place, table in enumerate(tables, start=1):
        _draw_time_against_memory(figure.add_subplot(lines, columns, place), table)
    drawn = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    handles = [drawn[decoder] for decoder in _MARKS if decoder in drawn]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(_MARKS), frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE.json")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="for decode.svg and budget.svg")
    args = parser.parse_args(argv)
    tables = _read_tables(args.files)
    charts = {
        "decode.svg": (_decode_chart, [table for table in tables if table.title in _DECODE_HEADINGS]),
        "budget.svg": (_budget_chart, [table for table in tables if table.title.endswith(_BUDGET_ENDING)]),
    }
    for name, (draw, its_tables) in charts.items():
        if not its_tables:
            print(f"Skipped {name}: no file holds its tables.")
            continue
        args.output.mkdir(parents=True, exist_ok=True)
        with mpl.rc_context():
            mpl.rcdefaults()  # Someone's own matplotlibrc must not change the file.
            mpl.rcParams.update(_STYLE)
            draw(its_tables).savefig(args.output / name, transparent=True, metadata={"Date": None, "Creator": None})
        print(args.output / name)
