"""Reports a ranking: its progress, a table with a verdict, a CSV file and an SVG plot."""

import csv
import math
import re
import statistics
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from html import escape
from pathlib import Path
from typing import Self

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from proxy.text import duration
from proxy.tools.sweep.axes import Axis
from proxy.tools.sweep.ranking import Goal, Ranking, Result, total_usage

_UNKNOWN = "-"


@dataclass(frozen=True)
class Statistics:
    """What was measured of one variant. The names are the CSV's columns; None means unknown."""

    prefill_tok_s: float | None
    output_tok_s_mean: float | None
    output_tok_s_median: float | None
    output_tok_s_deviation: float | None
    acceptance: float | None
    accepted_length: float | None
    resident_mib: int | None
    anonymous_mib: int | None
    output_hash: str
    output_differs: bool | None  # from the baseline's
    output_varies: bool  # between its own samples
    gpu_layers: int | None
    total_layers: int | None
    all_layers_on_gpu: bool | None
    pipelining: bool | None
    tokens_per_wh: float | None
    repeats: int
    launches: int


@dataclass(frozen=True)
class Row:
    """One variant's line in the table, the CSV and the plot."""

    result: Result
    rank: int | None
    score: float | None
    is_tied: bool  # with the leader
    is_dropped: bool
    stats: Statistics | None

    @property
    def label(self) -> str:
        return self.result.variant.label

    @property
    def status(self) -> str:
        if self.result.failure:
            return short_cause(self.result.failure, self.result.out_of_memory)
        if not self.result.samples:
            return "not run"
        if not self.score:
            return "no power readings"
        return "dropped" if self.is_dropped else "ok"


def report(ranking: Ranking, axes: Sequence[Axis], folder: Path) -> None:
    """Print the table, and write results.csv and results.svg."""
    rows = _rows(ranking)
    _write_csv(folder / "results.csv", axes, rows)
    svg = _plot(ranking.baseline.variant.model.name, ranking.rules.goal, rows)
    (folder / "results.svg").write_text(svg, encoding="utf-8")
    _print_table(ranking, rows)
    print(f"Wrote results.csv and results.svg to {folder}.")


def short_cause(failure: str, out_of_memory: bool) -> str:
    """Return a failure on one line. The variant's log has the rest."""
    if out_of_memory:
        return "out of memory"
    what, *logged = (line.strip() for line in failure.splitlines())
    errors = [line for line in logged if re.search(r"(?i:error|assert)|\sE\s", line)]
    return ": ".join([what, *(errors[:1] or logged[-1:])])


def rounded(value: float | None) -> str:
    """Return a rate with three or four significant digits."""
    if value is None:
        return _UNKNOWN
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _rows(ranking: Ranking) -> list[Row]:
    """Return the rows, best first, and then those without a score."""
    ties, cutoff = set(ranking.ties()), ranking.cutoff()
    ranks = {result: rank for rank, result in enumerate(ranking.ranked(), 1)}
    return [
        Row(
            result,
            ranks.get(result),
            ranking.score(result),
            is_tied=result in ties,
            is_dropped=ranking.is_dropped(result, cutoff),
            stats=_statistics(result, ranking.baseline),
        )
        for result in dict.fromkeys([*ranks, *ranking.results])
    ]


def _statistics(result: Result, baseline: Result) -> Statistics | None:
    if result.failure or not result.samples:
        return None
    usage, rates = total_usage(result.samples), Goal.OUTPUT.scores(result.samples)
    last, layers = result.runs[-1], result.layers
    return Statistics(
        prefill_tok_s=usage.prefill_rate,
        output_tok_s_mean=usage.output_rate,
        output_tok_s_median=statistics.median(rates) if rates else None,
        output_tok_s_deviation=statistics.stdev(rates) if len(rates) > 1 else None,
        acceptance=usage.acceptance,
        accepted_length=usage.accepted_length,
        resident_mib=last.resident_bytes and last.resident_bytes >> 20,
        anonymous_mib=last.anonymous_bytes and last.anonymous_bytes >> 20,
        output_hash=result.hashes[0],
        output_differs=not set(result.hashes) <= set(baseline.hashes) if baseline.hashes else None,
        output_varies=len(result.hashes) > 1,
        gpu_layers=layers[0] if layers else None,
        total_layers=layers[1] if layers else None,
        all_layers_on_gpu=layers[0] >= layers[1] if layers else None,
        pipelining=last.pipelined,
        tokens_per_wh=Goal.ENERGY.score(result.samples),
        repeats=len(result.samples),
        launches=len(result.runs),
    )


# Progress, on standard error


class Progress:
    """A line for each finished run and, on a terminal, a bar for the current one."""

    def __init__(self) -> None:
        self.heading = ""
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(20),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # the sweep shares its cores with what it measures
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        self._last_status = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def status(self, text: str) -> None:
        """Show on the bar what the current run is doing."""
        self._bar.update(self._task, description=f"{text}: {self.heading}")
        self._last_status = text

    def waiting(self, text: str) -> None:
        """Like `status`, but without a terminal it is printed, once."""
        if self._bar.disable and text != self._last_status:
            self.note(text)
        self.status(text)

    def begin_run(self, result: Result, ranking: Ranking) -> None:
        done, total, time_left = _position(ranking)
        self._bar.update(self._task, completed=done, total=total)
        self.heading = result.variant.label + time_left

    def end_run(self, result: Result, ranking: Ranking) -> None:
        goal, run = ranking.rules.goal, result.runs[-1]
        if run.failure:
            outcome = short_cause(run.failure, run.out_of_memory)
        else:
            outcome = f"{rounded(goal.score(run.samples))} {goal.unit}"
            if ranking.is_dropped(result, ranking.cutoff()):
                outcome += ", dropped"
        done, total, time_left = _position(ranking)
        self.note(f"[{done}/{total}] {result.variant.label}: {outcome}{time_left}")


def _position(ranking: Ranking) -> tuple[int, int, str]:
    """Return the runs done, the runs in all, and the time left, without any wait for cards."""
    runs, due = [run for result in ranking.results for run in result.runs], len(ranking.due())
    seconds = [run.seconds for run in runs if run.samples]
    time_left = (
        f" (about {duration(statistics.fmean(seconds) * due)} left)" if seconds and due else ""
    )
    return len(runs), len(runs) + due, time_left


# The table

_UNLIMITED_WIDTH = 1000


def _formatted(value: object, layout: str = "") -> str:
    return _UNKNOWN if value is None else format(value, layout)


def _marked_hash(stats: Statistics) -> str:
    return stats.output_hash + "!" * bool(stats.output_differs) + "?" * stats.output_varies


def _layers(stats: Statistics) -> str:
    if stats.total_layers is None:
        return _UNKNOWN
    return "all" if stats.all_layers_on_gpu else f"{stats.gpu_layers}/{stats.total_layers}"


_COLUMNS: Mapping[str, Callable[[Statistics], str]] = {
    "prefill\ntok/s": lambda s: rounded(s.prefill_tok_s),
    "output\ntok/s": lambda s: rounded(s.output_tok_s_mean),
    "median": lambda s: rounded(s.output_tok_s_median),
    "dev.": lambda s: rounded(s.output_tok_s_deviation),
    "accept": lambda s: _formatted(s.acceptance, ".3f"),
    "acc.\nlen": lambda s: _formatted(s.accepted_length, ".2f"),
    "RSS\nMiB": lambda s: _formatted(s.resident_mib),
    "anon\nMiB": lambda s: _formatted(s.anonymous_mib),
    "output\nhash": _marked_hash,
    "on\nGPU": _layers,
    "pipe": lambda s: {True: "yes", False: "no", None: _UNKNOWN}[s.pipelining],
    "tok/\nWh": lambda s: _formatted(s.tokens_per_wh, ".0f"),
}
_MARKS = {
    "~": "within the noise of the leader",
    "x": "dropped early as a clear loser",
    "!": "output differs from the baseline's",
    "?": "output differs between its own repeats",
}


def _print_table(ranking: Ranking, rows: Sequence[Row]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    measured = [(row, row.stats) for row in rows if row.stats]
    if measured:
        table = _table(measured, with_labels=True)
        wide = console.options.update_width(_UNLIMITED_WIDTH)
        # On a narrow terminal, the labels go below the table.
        is_narrow = console.measure(table, options=wide).maximum > console.width
        console.print(_table(measured, with_labels=False) if is_narrow else table, crop=False)
        for row, _ in measured if is_narrow else ():
            console.print(f"{_marked_rank(row):>3} {row.label}", soft_wrap=True)
        marks = "".join(_marked_rank(row) + _marked_hash(stats) for row, stats in measured)
        for mark in filter(marks.__contains__, _MARKS):
            console.print(f"{mark} {_MARKS[mark]}", style="dim")
    for row in rows:
        if not row.stats and row.result.failure:
            console.print(f"{row.label}: {row.status}", style="red", soft_wrap=True)
    console.print()
    for sentence in _verdict(ranking, rows):
        console.print(sentence, soft_wrap=True)


def _verdict(ranking: Ranking, rows: Sequence[Row]) -> Iterator[str]:
    """Yield the sentences that say what can be concluded."""
    best, *others = rows
    if not (best.score and best.stats):
        return
    lead = best.score

    def against(row: Row, role: str) -> str:
        gain = lead / (row.score or lead) - 1
        judged = "within" if row.is_tied else "beyond"
        return f"Its lead of {gain:.1%} over {role} ({rounded(row.score)}) is {judged} the noise."

    yield f"Best: {best.label}, at {rounded(lead)} {ranking.rules.goal.unit}."
    scored = [row for row in others if row.score]
    for row in scored:
        if row.result is ranking.baseline:
            yield against(row, "the baseline")
        elif row is scored[0]:
            yield against(row, row.label)
    if any(row.is_tied and row.result is ranking.baseline for row in scored):
        yield "So this is no reason to change. More --tokens, --repeats or --rounds may tell."
    if scored and len(best.result.runs) < 2:
        yield "It was run just once, so the noise between its runs is unknown."
    if best.stats.output_differs:
        yield "Its output differs from the baseline's. Read some before you adopt it."
    if best.stats.gpu_layers and not best.stats.all_layers_on_gpu:
        yield "Some of its layers run on the CPU."


def _marked_rank(row: Row) -> str:
    return _formatted(row.rank) + "~" * row.is_tied + "x" * row.is_dropped


def _table(measured: Sequence[tuple[Row, Statistics]], with_labels: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, with_labels, 0, 0))
    columns = {"#": [_marked_rank(row) for row, _ in measured]}
    if with_labels:
        columns["variant"] = [row.label for row, _ in measured]
    columns |= {name: [cell(stats) for _, stats in measured] for name, cell in _COLUMNS.items()}
    for name, cells in columns.items():
        is_text = name in ("#", "variant", "output\nhash")
        # A number that was cut short would be a wrong number.
        width = max(map(len, [*name.split(), *cells]))
        table.add_column(name, justify="left" if is_text else "right", min_width=width)
    for (row, _), *cells in zip(measured, *columns.values(), strict=True):
        table.add_row(*cells, style="bold" if row.rank == 1 else None)
    return table


# The CSV file

_CSV_FORMAT = 1
# A spreadsheet would run these as formulas, or read 11,12, 3/2 and 12e34567 as numbers or dates.
_MISREAD = re.compile(r"""\s*[-=+@"']|[\d\s.,/:eE%+-]+$""")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,6})(\.\d+)?")


def _write_csv(path: Path, axes: Sequence[Axis], rows: Sequence[Row]) -> None:
    names = [field.name for field in fields(Statistics)]
    header = ["rank", "variant", "baseline", *(_csv_title(axis) for axis in axes), "status"]
    header += ["within_noise", *names, "cards", "log", "command", "format"]
    # The byte-order mark tells Excel that this is UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(csv_cell, header))
        for row in rows:
            variant, is_valid = row.result.variant, not row.result.variant.problem
            cells = [
                *(row.rank, variant.label, variant.is_baseline, *variant.values, row.status),
                row.is_tied if row.rank else None,
                *(astuple(row.stats) if row.stats else [None] * len(names)),
                " ".join(variant.deployment.cards) if is_valid else None,
                f"logs/variant-{row.result.number}.log" if row.result.runs else None,
                variant.model.shown_command(variant.deployment) if is_valid else None,
                _CSV_FORMAT,
            ]
            writer.writerow(map(csv_cell, cells))


def _csv_title(axis: Axis) -> str:
    return " ".join(word.lstrip("-") for word in axis.name.split())


def csv_cell(value: object) -> object:
    """Return the value in a form that a spreadsheet reads as what it is."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str) and _MISREAD.match(value) and not _PLAIN_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


# The plot: a bar for each variant, with a dot for each sample. Lengths are in pixels.

_MOST_BARS = 60
_ROW_HEIGHT, _TOP, _SCORE_WIDTH, _BAR_WIDTH, _MARGIN = 34, 84, 64, 540, 16
_LETTER_WIDTH = 7.3  # in the labels' font
_LONGEST_LABEL = 56
_BEST, _TIED, _BEATEN, _DROPPED = "#1b7f5c", "#7cc4a8", "#9db4cc", "#d5dbe1"
_LEGEND = {"best": _BEST, "within its noise": _TIED, "behind": _BEATEN, "dropped early": _DROPPED}


def _plot(model: str, goal: Goal, every: Sequence[Row]) -> str:
    rows = [r for i, r in enumerate(every) if i < _MOST_BARS or r.result.variant.is_baseline]
    longest = min(_LONGEST_LABEL, max(len(row.label) for row in rows))
    left = _MARGIN + _SCORE_WIDTH + round(longest * _LETTER_WIDTH)
    width, bottom = left + _BAR_WIDTH + 2 * _MARGIN, _TOP + _ROW_HEIGHT * len(rows)
    most = max((x for row in rows for x in goal.scores(row.result.samples)), default=1)
    scale = _BAR_WIDTH / most
    title = f"{model}: {goal.unit}"
    if len(rows) < len(every):
        title += f", the best {_MOST_BARS} of {len(every)}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 36}" '
        f'viewBox="0 0 {width} {bottom + 36}" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _svg_text(_MARGIN, 28, title, 'font-size="17" font-weight="bold"'),
        *_legend(),
    ]
    for tick in _ticks(most):
        x = left + tick * scale
        parts.append(f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="#e4e7ea"/>')
        parts.append(_svg_text(x, bottom + 18, f"{tick:g}", 'text-anchor="middle" fill="#555"'))
    for index, row in enumerate(rows):
        parts += _bar(row, goal, left, _TOP + _ROW_HEIGHT * (index + 0.5), scale)
    return "\n".join([*parts, "</svg>\n"])


def _legend() -> Iterator[str]:
    x = _MARGIN
    for name, colour in _LEGEND.items():
        yield f'<rect x="{x}" y="44" width="12" height="12" fill="{colour}"/>'
        yield _svg_text(x + 17, 54, name)
        x += 40 + 6 * len(name)
    yield f'<circle cx="{x + 6}" cy="50" r="2.5" opacity="0.6"/>'
    yield _svg_text(x + 17, 54, "one repeat")


def _bar(row: Row, goal: Goal, left: int, y: float, scale: float) -> Iterator[str]:
    label = row.label
    lines = textwrap.wrap(label, _LONGEST_LABEL, max_lines=2, break_on_hyphens=False)
    for index, line in enumerate(lines):
        at = y + 4 + 13 * (index - (len(lines) - 1) / 2)
        yield _svg_text(left - _SCORE_WIDTH, at, line, 'text-anchor="end" font-family="monospace"')
    if not row.score:
        yield _svg_text(left + 6, y + 4, textwrap.shorten(row.status, 80), 'fill="#b3261e"')
        return
    behind = _DROPPED if row.is_dropped else _BEATEN
    colour = _BEST if row.rank == 1 else _TIED if row.is_tied else behind
    length = row.score * scale
    yield f'<rect x="{left}" y="{y - 10}" width="{length:.1f}" height="20" fill="{colour}"/>'
    for score in goal.scores(row.result.samples):
        yield f'<circle cx="{left + score * scale:.1f}" cy="{y}" r="2.5" opacity="0.6"/>'
    yield _svg_text(left - 8, y + 4, rounded(row.score), 'text-anchor="end" font-weight="bold"')


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * n for n in (1, 2, 5, 10) if most / (power * n) <= 6)
    return [step * n for n in range(int(most / step) + 1)]


def _svg_text(x: float, y: float, text: str, style: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'
