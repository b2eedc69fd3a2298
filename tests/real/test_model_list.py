"""What the model list says that only a real llama-server can show."""

from tests.support import private_cards
from tests.support.dealer import eventually

HELLO = {"model": "a", "prompt": "Hello", "n_predict": 1}


def test_a_sleeping_backend_is_listed_as_such_and_stays_asleep(dealer, llama_server, models):
    command = f"{llama_server} -m {models}/tiny-llama.gguf -c 512 -t 1 --sleep-idle-seconds 1"
    dealer.start({"models": {"a": {"cmd": f"{command} --device none"}}})
    assert dealer.post("/completion", HELLO).status == 200
    eventually(lambda: dealer.states() == {"a": "sleeping"})
    assert dealer.get("/props?model=a").json()["is_sleeping"]
    dealer.post("/models/unload", {"model": "a"})
    eventually(lambda: dealer.states() == {"a": "unloaded"})


def test_an_automatic_model_lists_the_cards_that_it_would_get(
    dealer, llama_server, models, tmp_path
):
    program = private_cards.install(tmp_path, llama_server)
    model = {"groups": "auto", "cmd": f"{program} -m {models}/tiny-llama.gguf -c 512 -t 1"}
    dealer.start({"models": {"a": model}})

    def cards():
        return dealer.get("/v1/models/a").json()["cards"]

    assert dealer.post("/completion", HELLO).status == 200
    (card,) = cards()
    dealer.post("/models/unload", {"model": "a"})
    eventually(lambda: dealer.get("/api/status").json()["models"][0]["state"] == "unloaded")
    assert cards() == [card]
