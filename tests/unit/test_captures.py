import tracemalloc

from proxy.api.captures import Capture, Captures


def test_small_bodies_stay_within_the_memory_that_the_user_allows():
    limit, captures = 1 << 20, Captures(lambda: limit)
    tracemalloc.start()
    try:
        for number in range(20_000):
            body = b'{"model": "embed", "input": "word %d"}' % number
            captures.add(Capture(number, "embed", body, body))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit / 2 < used < limit
    assert captures.get(0) is None and captures.get(number).sent == body
