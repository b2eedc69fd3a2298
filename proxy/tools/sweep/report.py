"""The ranked table, and what can be concluded from it."""

from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from proxy.tools.sweep.contest import Contest
from proxy.tools.sweep.figures import Figures, Row, number

_UNKNOWN = "-"
_WIDE = 1000


def _text(value: object, layout: str = "") -> str:
    return _UNKNOWN if value is None else format(value, layout)


def _hash(figures: Figures) -> str:
    return figures.output_hash + "!" * bool(figures.output_differs) + "?" * figures.output_varies


def _layers(figures: Figures) -> str:
    if figures.total_layers is None:
        return _UNKNOWN
    return "all" if figures.all_layers_on_gpu else f"{figures.gpu_layers}/{figures.total_layers}"


_COLUMNS: dict[str, Callable[[Figures], str]] = {
    "prefill\ntok/s": lambda f: number(f.prefill_tok_s),
    "output\ntok/s": lambda f: number(f.output_tok_s_mean),
    "median": lambda f: number(f.output_tok_s_median),
    "dev.": lambda f: number(f.output_tok_s_deviation),
    "accept": lambda f: _text(f.acceptance, ".3f"),
    "acc.\nlen": lambda f: _text(f.accepted_length, ".2f"),
    "RSS\nMiB": lambda f: _text(f.resident_mib),
    "anon\nMiB": lambda f: _text(f.anonymous_mib),
    "output\nhash": _hash,
    "on\nGPU": _layers,
    "pipe": lambda f: {True: "yes", False: "no", None: _UNKNOWN}[f.pipelining],
    "tok/\nWh": lambda f: _text(f.tokens_per_wh, ".0f"),
}
_KEY = {
    "~": "within the noise of the leader",
    "x": "dropped early as a clear loser",
    "!": "output differs from the baseline's",
    "?": "output differs between its own repeats",
}


def show(contest: Contest, rows: Sequence[Row]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDE
    measured = [(row, row.figures) for row in rows if row.figures]
    if measured:
        table = _table(measured, with_labels=True)
        wide = console.options.update_width(_WIDE)
        is_narrow = console.measure(table, options=wide).maximum > console.width
        console.print(_table(measured, with_labels=False) if is_narrow else table, crop=False)
        for row, _ in measured if is_narrow else ():
            console.print(f"{_place(row):>3} {row.result.variant.label}", soft_wrap=True)
        marks = "".join(_place(row) + _hash(figures) for row, figures in measured)
        for mark in filter(marks.__contains__, _KEY):
            console.print(f"{mark} {_KEY[mark]}", style="dim")
    for row in rows:
        if not row.figures and row.result.failure:
            console.print(f"{row.result.variant.label}: {row.status}", style="red", soft_wrap=True)
    console.print()
    for sentence in verdict(contest, rows):
        console.print(sentence, soft_wrap=True)


def verdict(contest: Contest, rows: Sequence[Row]) -> Iterator[str]:
    best, *others = rows
    if not (best.score and best.figures):
        return
    lead = best.score

    def against(row: Row, role: str) -> str:
        gain = lead / (row.score or lead) - 1
        judged = "within" if row.is_tied else "beyond"
        return f"Its lead of {gain:.1%} over {role} ({number(row.score)}) is {judged} the noise."

    yield f"Best: {best.result.variant.label}, at {number(lead)} {contest.rules.goal.unit}."
    scored = [row for row in others if row.score]
    for row in scored:
        if row.result is contest.baseline:
            yield against(row, "the baseline")
        elif row is scored[0]:
            yield against(row, row.result.variant.label)
    if any(row.is_tied and row.result is contest.baseline for row in scored):
        yield "So this is no reason to change. More --tokens, --repeats or --rounds may tell."
    if scored and len(best.result.launches) < 2:
        yield "It was launched just once, so the noise between its launches is unknown."
    if best.figures.output_differs:
        yield "Its output differs from the baseline's. Read some before you adopt it."
    if best.figures.gpu_layers and not best.figures.all_layers_on_gpu:
        yield "Some of its layers run on the CPU."


def _place(row: Row) -> str:
    return _text(row.rank) + "~" * row.is_tied + "x" * (row.status == "dropped")


def _table(measured: Sequence[tuple[Row, Figures]], with_labels: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, with_labels, 0, 0))
    columns = {"#": [_place(row) for row, _ in measured]}
    if with_labels:
        columns["variant"] = [row.result.variant.label for row, _ in measured]
    columns |= {name: [cell(f) for _, f in measured] for name, cell in _COLUMNS.items()}
    for name, cells in columns.items():
        is_text = name in ("#", "variant", "output\nhash")
        # A figure that was cut short would be a wrong figure.
        width = max(map(len, [*name.split(), *cells]))
        table.add_column(name, justify="left" if is_text else "right", min_width=width)
    for (row, _), *cells in zip(measured, *columns.values(), strict=True):
        table.add_row(*cells, style="bold" if row.rank == 1 else None)
    return table
