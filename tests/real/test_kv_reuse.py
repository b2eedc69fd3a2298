"""How much of a prompt is reused, through the proxy and on today's llama-server.

Reuse is read from the server's own count of prefilled tokens. One proxy serves every test.
"""

import base64
import os
import signal
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dealer import Dealer, eventually
from tests.support.kv_box import (
    ANTHROPIC,
    CHAT,
    HYBRID,
    KINDS,
    PLAIN,
    RESPONSES,
    ROUTES,
    WINDOW,
    Box,
    Conversation,
    prose,
)

SLOTS = {"one": "-np 1", "four": ""}
# About one of these tests' conversations fits into the RAM cache.
SMALL_RAM = {f"{kind}-{n}": (kind, f"{SLOTS[n]} -cram 4") for kind in KINDS for n in SLOTS}
AMPLE_RAM = {
    "plain-ample": (PLAIN, "-np 1"),
    "window-ample": (WINDOW, ""),
    "hybrid-ample": (HYBRID, ""),
    "hybrid-divided": (HYBRID, "-np 2"),
}
NO_RAM = {"window-without-ram": (WINDOW, "-cram 0")}
DRAFTS = {
    "dspark": ("tiny-long", "-np 1 -md {}/tiny-long-dspark.gguf --spec-type draft-dspark"),
    "gemma-mtp": ("tiny-gemma4", "-md {}/tiny-gemma4-mtp.gguf --spec-type draft-mtp"),
    "qwen-mtp": ("tiny-qwen35-mtp", "-np 1 --spec-type draft-mtp"),
}
VISION = {f"{kind}-vision": (kind, "-fa off --mmproj {}/tiny-mmproj.gguf") for kind in KINDS}
# With flash attention, batch boundaries alone move a tiny model's log-probabilities.
EXACT = {f"{kind}-exact": (kind, "-fa off") for kind in KINDS}
ENOUGH = 0.95


@pytest.fixture(scope="module")
def shared_box(tmp_path_factory, llama_server, models):
    every = SMALL_RAM | AMPLE_RAM | NO_RAM | DRAFTS | VISION | EXACT
    with Dealer(tmp_path_factory.mktemp("kv")) as dealer:
        box = Box(dealer, llama_server, models)
        yield box.start({name: box.model(w, f.format(models)) for name, (w, f) in every.items()})


@pytest.fixture
def box(shared_box):
    yield shared_box
    for model in shared_box.dealer.loaded():
        shared_box.unload(model)


def begin(box, model, route=ROUTES[0], words=750):
    return Conversation(box, model, route).send(prose(words))


def title_request(box, model):
    Conversation(box, model).send(prose(30))


@pytest.mark.parametrize("model", SMALL_RAM | NO_RAM)
def test_more_conversations_than_the_ram_cache_holds_on_every_route(box, model):
    conversations = [begin(box, model, route) for route in ROUTES]
    for conversation in conversations:
        title_request(box, model)
        assert conversation.ask() >= ENOUGH, f"without a swap, on {conversation.route}"
    for conversation in conversations:
        conversation.send(prose(100))
    box.unload(model)
    for conversation in conversations:
        assert conversation.ask() >= ENOUGH, f"after a swap, on {conversation.route}"
    assert box.count("hits", model) >= len(ROUTES)
    assert box.count("saved_tokens", model) >= 750 * len(ROUTES)
    assert box.count("misses", model) == 0


@pytest.mark.parametrize("model", SMALL_RAM)
def test_a_new_session_starts_with_its_system_prompt_and_tools_cached(box, model):
    heads = [(route, prose(550), prose(200)) for route in ROUTES]
    for head in heads:
        first = Conversation(box, model, *head)
        # The head's own snapshot costs no second prefill. 300 tokens are the prediction check's.
        assert first.ask(prose(600)) * first.prompt_tokens > -330
        assert Conversation(box, model, *head).ask(prose(8)) >= ENOUGH, head[0]
        assert first.ask() >= ENOUGH, "the second session destroyed the first"
    box.unload(model)
    for head in heads:
        assert Conversation(box, model, *head).ask(prose(8)) >= ENOUGH, head[0]


def test_conversations_survive_the_crash_of_an_idle_backend(box):
    saves = {model: box.count("saves", model) for model in SMALL_RAM}
    conversations = [begin(box, m, ROUTES[n % len(ROUTES)]) for n, m in enumerate(SMALL_RAM)]
    for model, before in saves.items():
        eventually(lambda: box.count("saves", model) > before)  # noqa: B023
        (pid,) = box.pids(model)
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not box.dealer.loaded())
    for conversation in conversations:
        assert conversation.ask() >= ENOUGH, conversation.model


@pytest.mark.parametrize("model", DRAFTS)
def test_a_draft_is_accepted_as_often_as_without_a_swap(box, model):
    def accepted(conversation, **more):
        before = box.server_count("spec_decode_num_accepted_tokens", model)
        reused = conversation.ask(tokens=60, **more)
        return box.server_count("spec_decode_num_accepted_tokens", model) - before, reused

    conversations = [Conversation(box, model, route) for route in ROUTES]
    for conversation in conversations:
        conversation.send(prose(600), tokens=300)
        conversation.send(tokens=1)  # this template has the reply prefilled once more
    box.unload(model)
    for conversation in conversations:
        restored, reused = accepted(conversation)
        assert reused >= ENOUGH, conversation.route
        del conversation.messages[-2:]
        uncached = {"cache_prompt": False}
        cold, reused = accepted(conversation, **uncached, extra_params=uncached)
        assert cold > 10 and reused <= 0, conversation.route
        assert restored >= 0.9 * cold, conversation.route


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_that_comes_back_unchanged_is_not_prefilled_again(box, kind):
    def complete(prompt, tokens):
        body = {
            "model": f"{kind}-one",
            "prompt": prompt,
            "n_predict": tokens,
            "return_tokens": True,
        }
        return box.dealer.post("/completion", body).json()

    prompt = list(range(1000, 1600))
    prompt += complete(prompt, 200)["tokens"]
    box.unload(f"{kind}-one")
    assert complete([*prompt, 500], 1)["timings"]["prompt_n"] == 2


@pytest.mark.parametrize("model", EXACT)
def test_a_restored_turn_predicts_what_a_cold_one_does(box, model):
    conversation = begin(box, model)
    for _ in range(4):
        conversation.send(prose(40))
    box.unload(model)
    conversation.assert_predicts_as_if_cold()

    # Trimming has kept the checkpoint that an edit of the last question goes back to.
    box.unload(model)
    del conversation.messages[-4:]
    conversation.assert_predicts_as_if_cold(0.9)
    manifest = box.snapshots(model)[0][1]
    assert len(manifest["contents"]["checkpoints"] or ()) <= 4
    assert (manifest["dropped_bytes"] > 0) == (not model.startswith(PLAIN))


def question_with_picture(route, shade):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes([shade]) * 32) * 32))
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()
    url, text = f"data:image/png;base64,{png}", {"type": "text", "text": prose(750)}
    source = {"type": "base64", "media_type": "image/png", "data": png}
    return {
        CHAT: [{"type": "image_url", "image_url": {"url": url}}, text],
        ANTHROPIC: [{"type": "image", "source": source}, text],
        RESPONSES: [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}],
    }[route]


@pytest.mark.parametrize("model", VISION)
def test_a_conversation_with_images_is_restored(box, model):
    chat, *others = (
        Conversation(box, model, route).send(question_with_picture(route, 50 * n))
        for n, route in enumerate(ROUTES)
    )
    box.unload(model)
    chat.assert_predicts_as_if_cold()
    for conversation in others:
        assert conversation.ask() >= ENOUGH, conversation.route


@pytest.mark.parametrize("model", AMPLE_RAM)
def test_agents_that_alternate_use_the_ram_cache_and_lose_nothing_at_a_swap(box, model):
    system = prose(500)
    agents = [Conversation(box, model, route, system).send(prose(300)) for route in ROUTES[:1] * 3]
    restored = box.count("hits", model)
    for _ in range(9):
        for agent in agents:
            assert (1 - agent.ask(prose(40))) * agent.prompt_tokens < 75
    assert box.count("hits", model) == restored
    assert box.count("saves", model) < 22
    box.unload(model)
    for agent in agents:
        assert (1 - agent.ask()) * agent.prompt_tokens < 45


@pytest.mark.parametrize("model", ["window-ample", "hybrid-ample", f"{PLAIN}-four"])
def test_subagents_that_run_at_once_are_each_restored(box, model):
    system = prose(600)
    agents = [Conversation(box, model, system=system) for _ in range(4)]
    # Two replies that end in the batch in which a third begins could overflow the RAM cache.
    lengths = (8, 40, 80, 120)

    def prefilled_beyond_the_new_tokens(words):
        before = box.prefilled(model) - sum(agent.prompt_tokens for agent in agents)
        with ThreadPoolExecutor(len(agents)) as pool:
            list(pool.map(Conversation.send, agents, map(prose, [words] * 4), lengths))
        return box.prefilled(model) - sum(agent.prompt_tokens for agent in agents) - before

    assert prefilled_beyond_the_new_tokens(200) < 330 - 3 * 600  # 300 are the prediction check's
    for _ in range(3):
        assert prefilled_beyond_the_new_tokens(50) < 40
    box.unload(model)
    assert prefilled_beyond_the_new_tokens(50) < 40


@pytest.mark.parametrize("model", ["plain-ample", "window-ample", "hybrid-ample"])
def test_a_hundred_turns_write_at_most_six_times_their_final_size(box, model):
    """A title request after each turn offers a save as often as a pause would."""
    conversation = begin(box, model, words=450)
    before = box.count("written_bytes", model)
    for _ in range(100):
        conversation.send(prose(20), tokens=1)
        Conversation(box, model).send("Title?", tokens=1)
    written = box.count("written_bytes", model) - before
    assert conversation.ask() >= ENOUGH
    box.unload(model)
    _, final = eventually(
        lambda: next((s for s in box.snapshots(model) if s[1]["contents"]["tokens"] > 3000), None)
    )
    assert final["size"] < written <= 6 * final["size"]


def test_a_prompt_that_was_cancelled_while_it_streamed_is_kept(box):
    conversation = Conversation(box, f"{HYBRID}-four")
    conversation.messages = [{"role": "user", "content": prose(750)}]
    body = conversation.body(5000) | {"stream": True}
    stream = box.dealer.post(conversation.route, body, preload_content=False)
    assert stream.read(2000)
    stream.close()
    conversation.messages.append({"role": "assistant", "content": "As I"})
    title_request(box, conversation.model)
    box.unload(conversation.model)
    assert conversation.ask() >= ENOUGH


def test_a_refused_prompt_is_not_taken_for_what_its_slot_still_holds(box):
    model = f"{PLAIN}-one"
    begin(box, model)
    refused = Conversation(box, model)
    refused.messages = [{"role": "user", "content": prose(9000)}]
    assert box.dealer.post(refused.route, refused.body(1)).status == 400
    box.unload(model)
    sizes = [manifest["contents"]["prompt"]["size"] for _, manifest in box.snapshots(model)]
    assert 0 < max(sizes) < len(refused.messages[0]["content"])
