import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.llama.log import OutputReader
from proxy.llama.stream import StreamWatcher
from proxy.llama.usage import BodyWatcher, Counters
from proxy.records import Usage

TIMINGS = {
    "cache_n": 7,
    "prompt_n": 30,
    "prompt_ms": 500.0,
    "predicted_n": 33,
    "predicted_ms": 2000.0,
    "draft_n": 30,
    "draft_n_accepted": 22,
}
USAGE = Usage(30, 7, 33, 30, 0.5, 32, 10, 2.0, 30, 22)


def data(value):
    return f"data: {json.dumps(value, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()


def chunk(content=None, finish=None, **extra):
    return data({"choices": [{"finish_reason": finish, "delta": {"content": content}}], **extra})


def watch(*pieces):
    watcher = StreamWatcher()
    for piece in pieces:
        watcher.feed(piece)
    return watcher


def usage_of_body(body):
    watcher = BodyWatcher()
    for start in range(0, len(body), 50_000):
        watcher.feed(body[start : start + 50_000])
    return watcher.usage()


LOOKALIKES = ['"timings":{"predicted_n":9}', "data: [DONE]", "\nevent: error", '"error":{', "größe"]
STREAM = (
    b"".join(map(chunk, LOOKALIKES)) + chunk(finish="stop", timings=TIMINGS) + b"data: [DONE]\n\n"
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sets(st.integers(1, len(STREAM) - 1), max_size=40))
def test_the_usage_are_exact_however_the_bytes_are_cut(cuts):
    edges = [0, *sorted(cuts), len(STREAM)]
    watcher = watch(*(STREAM[a:b] for a, b in pairwise(edges)))
    assert (watcher.finished, watcher.between_events, watcher.error) == (True, True, None)
    assert watcher.usage() == USAGE


def test_byte_by_byte_and_with_crlf():
    stream = STREAM.replace(b"\n\n", b"\r\n\r\n")
    assert watch(*(bytes([byte]) for byte in stream)).usage() == USAGE


def test_a_models_own_words_are_not_taken_for_usage_or_an_ending():
    watcher = watch(*map(chunk, LOOKALIKES))
    assert (watcher.finished, watcher.error, watcher.usage()) == (False, None, None)
    assert watcher.tokens >= len(LOOKALIKES)


def test_derived_usage():
    assert USAGE.output_rate == 16
    assert USAGE.prefill_rate == 60
    assert USAGE.accepted_length == 3.2
    assert usage_of_body(b'{"timings":{"predicted_n":1,"predicted_ms":0.001}}').output_rate is None


def test_running_totals_count_once_and_choices_add_up():
    running = [chunk("a", timings=TIMINGS | {"predicted_n": n}) for n in (1, 2)]
    end = chunk(finish="stop", timings=TIMINGS)
    assert watch(*running, end).usage() == USAGE
    assert watch(*running).usage().generated_tokens == 2
    assert watch(*running, end, end).usage() == USAGE + USAGE


def test_the_end_of_one_choice_is_not_the_end_of_the_reply():
    def choice(index, finish):
        return data({"choices": [{"finish_reason": finish, "index": index, "delta": {}}]})

    assert not watch(choice(1, None), choice(0, "stop")).finished
    assert watch(choice(1, None), choice(0, "stop"), choice(1, "stop")).finished


def test_a_list_of_prompts_is_finished_only_when_each_has_its_answer():
    watcher = StreamWatcher(prompts=2)
    for index, is_last in enumerate([False, True]):
        watcher.feed(data({"index": index, "stop": True}))
        assert watcher.finished == is_last


def test_usage_counts_tokens_but_feeds_no_rate():
    start = {
        "message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 0}}
    }
    assert watch(data(start), data({"usage": {"output_tokens": 9}})).usage() == Usage(4, 6, 9)
    openai = {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 6}, "output_tokens": 9}
    assert watch(data({"response": {"usage": openai}})).usage() == Usage(4, 6, 9)


@pytest.mark.parametrize("odd", [None, "12", -1, 1e300, True, [], {}])
def test_odd_values_are_left_out(odd):
    usage = usage_of_body(json.dumps({"timings": TIMINGS | {"predicted_ms": odd}}).encode())
    assert (usage.generated_tokens, usage.decoded_tokens, usage.generation_seconds) == (33, 0, 0)
    assert usage_of_body(json.dumps({"timings": odd, "usage": odd}).encode()) is None


def test_progress_and_pings_are_no_first_token():
    assert watch(b": ping\n\n", chunk(prompt_progress={"total": 9})).tokens == 0


def test_half_an_event_is_no_place_for_another():
    assert not watch(chunk("a")[:-1]).between_events
    assert not watch(chunk("a"), chunk("b")[:9]).between_events


def test_layers_are_those_of_the_real_load_of_the_main_model():
    reader = OutputReader()
    for layers, size in (("31/31", "0.00"), ("12/31", "54.10"), ("7/7", "20.00")):
        reader.feed([f"offloaded {layers} layers to GPU", f"ROCm0 model buffer size =  {size} MiB"])
    assert reader.layers == (12, 31)


def test_a_responses_stream_with_timings_on_every_event_counts_once():
    running = [
        data({"type": "response.output_text.delta", "delta": "a", "timings": TIMINGS})
        for _ in range(5)
    ]
    end = data({"type": "response.completed", "response": {}, "timings": TIMINGS})
    assert watch(*running, end).usage() == USAGE


def test_a_failed_response_is_an_error():
    failed = {"type": "response.failed", "response": {"error": {"message": "no room"}}}
    assert watch(data(failed)).error == "no room"


@pytest.mark.parametrize(
    "ping", [b":\n\n", b": ping\n\n", b'event: ping\ndata: {"type": "ping"}\n\n']
)
def test_pings_are_not_data(ping):
    watcher = StreamWatcher()
    assert [watcher.feed(piece) for piece in (chunk("a"), ping, chunk("b"))] == [True, False, True]


@pytest.mark.parametrize("order", [1, -1])
def test_the_usage_of_a_huge_reply_is_read_from_either_end(order):
    fields = [("usage", {"prompt_tokens": 12}), ("data", [0.125] * 500_000)]
    assert usage_of_body(json.dumps(dict(fields[::order])).encode()) == Usage(12)


def test_counters_are_given_to_a_reply_only_if_they_rose_by_its_tokens_alone():
    def reading(prompt, predicted):
        rows = {"prompt_tokens": prompt, "prompt_seconds": prompt / 60}
        rows |= {"tokens_predicted": predicted, "tokens_predicted_seconds": predicted / 16.5}
        return Counters.parse("".join(f"llamacpp:{k}_total {v:g}\n" for k, v in rows.items()))

    before, alone, shared = reading(600, 330), Usage(30, 7, 33), Usage(30, 7, 33)
    reading(630, 363).add_times(alone, before, before)
    reading(640, 400).add_times(shared, before, before)
    assert (alone.prefill_rate, alone.output_rate) == pytest.approx((60, 16))
    assert shared == Usage(30, 7, 33)


def test_an_empty_finish_reason_ends_nothing():
    watcher = StreamWatcher()
    watcher.feed(b'data: {"choices":[{"index":0,"delta":{"content":"a"},"finish_reason":""}]}\n\n')
    assert not watcher.finished
