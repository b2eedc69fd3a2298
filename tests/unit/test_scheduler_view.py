"""What the view says of states and waits."""

from proxy.records import Reason
from proxy.scheduler import events
from proxy.scheduler.view import Forecast
from tests.support.rig import Rig


def test_every_wait_names_whom_it_is_for_and_a_draining_backend_shows_it():
    rig = Rig(a="0", wide="0123", p="3")
    rig.load("a")
    rig.request("stream", "a")
    rig.request("w", "wide")
    assert rig.model("wide").wait.cause == "a has its time slice for 40 s more"
    assert rig.model("a").state == "loaded"
    rig.wait(41)
    rig.request("later", "p")
    rig.request("more", "a")
    view = rig.scheduler.view(rig.now)
    assert {name: (m.state, m.wait.holders, m.wait.cause) for name, m in view.models.items()} == {
        "a": ("unloading", ("wide",), "it is giving its cards to wide, and then loads again"),
        "wide": ("waiting", ("a",), "a is finishing 1 reply"),
        "p": ("waiting", ("wide",), "wide is ahead of it in the queue for its cards"),
    }
    [backend] = view.backends.values()
    assert (backend.draining, backend.leaving_cause) == (True, "a is finishing 1 reply")
    assert (view.models["a"].running, view.models["a"].waiting) == (1, 1)


def test_a_crash_shows_until_the_next_load_whether_or_not_the_model_was_busy():
    for busy in (True, False):
        rig = Rig(chat="0")
        rig.load("chat")
        if busy:
            rig.request("a", "chat")
        rig.fail("chat", "it crashed")
        rig.stopped("chat")
        assert (rig.model("chat").state, rig.model("chat").failure) == ("failed", "it crashed")
        rig.request("load", "chat", reason=Reason.MANUAL)
        assert rig.model("chat").state == "loading"
        rig.ready("chat")
        rig.release("load")
        rig.send(events.UnloadAsked("chat"))
        rig.stopped("chat")
        assert (rig.model("chat").state, rig.model("chat").failure) == ("unloaded", None)


def test_a_replica_that_fails_does_not_make_a_working_model_failed():
    rig = Rig(chat=("0 1", {"replicas": 2}))
    rig.load("chat")
    rig.request("a", "chat")
    assert rig.request("b", "chat") == ["launch chat on 1"]
    assert rig.fail("chat@1") == ["evict chat: load_failed", "grant b on 0"]
    assert rig.model("chat").failure is None


def test_a_forecast_names_victims_pins_and_sweeps():
    rig = Rig(a="0", pin=("1", {"pinned": True}), rival="0", wide="01", swept="2")
    rig.load("a")
    rig.load("pin")
    rig.hold("sweep", "2")
    forecasts = {name: rig.scheduler.forecast(name, rig.now) for name in ("rival", "wide", "swept")}
    assert forecasts == {
        "rival": Forecast(("0",), evicts=("a",)),
        "wide": Forecast(("0", "1"), blocked_by=("pin",)),
        "swept": Forecast(("2",), waits_for=("sweep",)),
    }


def test_a_removed_model_stays_visible_until_its_backend_has_gone():
    rig = Rig(old="0")
    rig.load("old")
    rig.request("a", "old")
    rig.configure(new="0")
    rig.request("b", "new")
    assert [backend.model for backend in rig.scheduler.view(rig.now).backends.values()] == ["old"]
    assert rig.model("new").wait.cause == "old is finishing 1 reply"
    assert rig.model("old").state == "unloading"


def test_the_likeliest_next_model_is_the_usual_successor_or_else_the_latest_used():
    rig = Rig(a="0", b="0", c="0")
    assert rig.scheduler.view(rig.now).likeliest_next is None
    loaded, guesses = None, ""
    for model in "ababca":
        rig.wait(1000)
        rig.request("r", model)
        if loaded:
            rig.stopped(loaded)
        rig.ready(model)
        rig.release("r")
        loaded = model
        guesses += (rig.scheduler.view(rig.now).likeliest_next or "-")[0]
    assert guesses == "-ababb"  # at the end c was used later, but b has always followed a


def test_a_slow_inspection_is_not_blamed_on_the_victim():
    rig = Rig(a="0", b="0")
    rig.load("a")
    rig.scheduler.handle(events.Requested(99, "b"), rig.now)
    assert rig.model("b").wait.cause == "its files are being checked"
