"""When a prompt is handed to a prefill group."""

from types import SimpleNamespace as Fake

from proxy.backends.prefill import HandOvers
from proxy.records import Observers


def test_no_prefill_group_is_loaded_for_a_prompt_that_takes_less_time_than_that_load():
    hand_overs = HandOvers(Observers())
    hand_overs.request_ended(Fake(model="m", usage=Fake(prefilled_tokens=500, prompt_seconds=1)))
    model = Fake(name="m", prefill=Fake(min_tokens=4096))
    assert not hand_overs.would_pay(model, Fake(uncached_tokens=lambda: 5000), load_seconds=60)
    assert hand_overs.would_pay(model, Fake(uncached_tokens=lambda: 50_000), load_seconds=60)
