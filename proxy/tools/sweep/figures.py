"""One row of figures for each variant, for the table, the CSV and the plot."""

import re
from dataclasses import dataclass

from proxy.tools.sweep.contest import Contest
from proxy.tools.sweep.results import Goal, Result

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Figures:
    """The names are the CSV's columns. None means unknown."""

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
    output_varies: bool  # between its own repeats
    gpu_layers: int | None
    total_layers: int | None
    all_layers_on_gpu: bool | None
    pipelining: bool | None
    tokens_per_wh: float | None
    repeats: int
    launches: int


@dataclass(frozen=True)
class Row:
    result: Result
    rank: int | None
    status: str
    score: float | None
    is_tied: bool  # with the leader
    figures: Figures | None


def rows_of(contest: Contest) -> list[Row]:
    """Best first, then those without a score."""
    ties, bar = set(contest.ties()), contest.bar()
    ranks = {result: rank for rank, result in enumerate(contest.ranked(), 1)}
    rows = []
    for result in {**ranks, **dict.fromkeys(contest.results)}:
        if failure := result.failure:
            status = cause_of(failure, result.out_of_memory)
        elif not result.samples:
            status = "not run"
        elif result not in ranks:
            status = "no power readings"
        else:
            status = "dropped" if contest.is_dropped(result, bar) else "ok"
        figures = _figures(result, contest.baseline) if result.samples and not failure else None
        score = contest.score(result)
        rows.append(Row(result, ranks.get(result), status, score, result in ties, figures))
    return rows


def cause_of(failure: str, out_of_memory: bool) -> str:
    """On one line. The variant's log has the rest."""
    if out_of_memory:
        return OUT_OF_MEMORY
    what, *logged = (line.strip() for line in failure.splitlines())
    errors = [line for line in logged if re.search(r"(?i:error|assert)|\sE\s", line)]
    return ": ".join([what, *(errors[:1] or logged[-1:])])


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _figures(result: Result, baseline: Result) -> Figures:
    usage, last, layers = result.usage, result.last, result.layers
    return Figures(
        usage.prefill_rate,
        usage.output_rate,
        result.median,
        result.deviation,
        usage.acceptance,
        usage.accepted_length,
        last.resident_bytes and last.resident_bytes >> 20,
        last.anonymous_bytes and last.anonymous_bytes >> 20,
        result.hashes[0],
        not set(result.hashes) <= set(baseline.hashes) if baseline.hashes else None,
        len(result.hashes) > 1,
        layers[0] if layers else None,
        layers[1] if layers else None,
        layers[0] >= layers[1] if layers else None,
        last.pipelined,
        Goal.ENERGY.score(result.samples),
        len(result.samples),
        len(result.launches),
    )
