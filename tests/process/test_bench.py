"""The benchmark's checks and arithmetic. No time is asserted here."""

import pytest

from bench.bodies import question, request
from bench.client import BenchError
from bench.contenders import Direct, compatible_sets
from bench.models import paced
from bench.results import OURS, PEER, Line, Target, table
from bench.rows import mixed, prefills


def test_only_a_reply_from_the_right_model_counts():
    first, second = paced("first"), paced("second")
    body = request("second", question(), tokens=3)
    with Direct([first, second]) as direct:
        with direct.client(first) as client, pytest.raises(BenchError, match="a bad reply"):
            client.chat("second", body)
        with direct.client(second) as client:
            assert client.chat("second", body).json()["timings"]["predicted_n"] == 3
        assert direct.backend_log.loads() == 2


@pytest.mark.parametrize(
    ("samples", "verdicts"),
    [
        ({OURS: [9, 3, 1], PEER: [4]}, "≤ llama-swap: met; ≤ 2 s: **missed**"),
        ({OURS: [1]}, "≤ llama-swap: not judged; ≤ 2 s: met"),
        ({PEER: [4]}, "≤ llama-swap: **missed**; ≤ 2 s: **missed**"),
    ],
)
def test_targets_are_judged_by_medians_and_a_failure_is_a_miss(samples, verdicts):
    line = Line("Wait", "s", samples, [Target(1, PEER), Target(2)])
    assert table({"row": [line]}).endswith(f"| {verdicts} |")


def test_the_least_prefill_is_each_prefix_once_for_each_model():
    first, next_turn = ("a", [1, 2, 3], [4]), ("a", [1, 2, 3, 4, 5], [])
    branch, other_model = ("a", [1, 2, 9, 4], []), ("b", [1, 2], [])
    assert prefills.fewest_possible([first, next_turn, branch, other_model]) == 3 + 1 + 2 + 2


def test_the_peers_may_run_disjoint_models_together():
    assert compatible_sets([*mixed.AGENTS, mixed.CHAT]) == [["coder", "chat"], ["writer", "chat"]]
