"""A restore never changes an answer: damage, other weights, adapters, old builds and sleep."""

import json
import shutil
import time

import gguf
import numpy as np
import pytest

from tests.support.dealer import Dealer, eventually
from tests.support.kv_box import HYBRID, PLAIN, WINDOW, Box, Conversation, prose

EXACT = "-fa off"  # with flash attention, batch boundaries alone move log-probabilities


@pytest.fixture(scope="module")
def shared_box(tmp_path_factory, llama_server, old_llama_server, models):
    with Dealer(tmp_path_factory.mktemp("kv")) as dealer:
        box = Box(dealer, llama_server, models)
        weights = shutil.copy(models / f"{PLAIN}.gguf", dealer.folder / "weights.gguf")
        write_adapter(dealer.folder / "adapter.gguf", seed=0)
        wrapper = dealer.folder / "llama-server"
        wrapper.symlink_to(llama_server)
        (system_last := dealer.folder / "system-last.jinja").write_text(
            "{% for message in messages | reverse %}{{ message.content }}\n{% endfor %}"
        )
        old = {"binary": old_llama_server}
        yield box.start(
            {
                "damaged": box.model(PLAIN, EXACT),
                "replaced": box.model(weights, EXACT),
                "rebuilt": box.model(PLAIN, EXACT, binary=wrapper),
                "lora": box.model(PLAIN, f"{EXACT} --lora-scaled {dealer.folder}/adapter.gguf:0.5"),
                "full-window": box.model(WINDOW, f"{EXACT} --swa-full"),
                "no-checkpoints": box.model(HYBRID, f"{EXACT} --ctx-checkpoints 0"),
                "sleeper": box.model(HYBRID, "--sleep-idle-seconds 2"),
                "light-sleeper": box.model(weights, f"{EXACT} --sleep-idle-seconds 2"),
                "system-last": box.model(HYBRID, f"--chat-template-file {system_last}"),
                "hybrid": box.model(HYBRID, EXACT),
                "old-plain": box.model(PLAIN, EXACT, **old),
                "old-window": box.model(WINDOW, EXACT, **old),
                "old-hybrid": box.model(HYBRID, EXACT, **old),
            }
        )


@pytest.fixture
def box(shared_box):
    yield shared_box
    for model in shared_box.dealer.loaded():
        shared_box.unload(model)


def saved_conversation(box, model):
    conversation = Conversation(box, model).send(prose(750))
    box.unload(model)
    return conversation


def assert_prefilled_rightly(conversation, why):
    """The next turn is prefilled, for the reason given, and predicts what it should."""
    assert conversation.ask(logprobs=True, top_logprobs=5) < 0.05
    assert why in conversation.box.last_miss()
    seen = conversation.logprobs()
    del conversation.messages[-2:]
    conversation.send(cache_prompt=False, logprobs=True, top_logprobs=5)
    assert seen == pytest.approx(conversation.logprobs(), abs=0.05)


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-300_000] + bytes(300_000), "damaged"),
    ],
)
def test_a_damaged_snapshot_is_deleted(box, damage, why):
    count = len(box.snapshots("damaged"))
    conversation = saved_conversation(box, "damaged")
    state, _ = eventually(lambda: box.snapshots("damaged")[count:])[0]
    state.write_bytes(damage(state.read_bytes()))
    assert_prefilled_rightly(conversation, why)
    eventually(lambda: not state.exists())


def test_snapshots_of_other_weights_are_set_aside(box):
    conversation = saved_conversation(box, "replaced")
    shutil.copy(box.models / f"{PLAIN}-other.gguf", box.dealer.folder / "weights.gguf")
    assert_prefilled_rightly(conversation, "saved with other weights")
    assert "not using KV snapshots that were saved with other weights" in box.dealer.log()


def test_snapshots_of_another_build_are_set_aside(box, old_llama_server):
    conversation = saved_conversation(box, "rebuilt")
    (box.dealer.folder / "llama-server").unlink()
    (box.dealer.folder / "llama-server").symlink_to(old_llama_server)
    assert_prefilled_rightly(conversation, "saved by another build")


def test_the_prediction_check_catches_what_the_identity_misses(tmp_path, llama_server, models):
    with Dealer(tmp_path) as dealer:
        box = Box(dealer, llama_server, models)
        box.start({"m": box.model(PLAIN, EXACT)})
        conversation = saved_conversation(box, "m")
        other = {"m": box.model(PLAIN, f"{EXACT} --rope-freq-base 500")}
        dealer.reload(box.config(other))
        saved_conversation(box, "m")
        dealer.stop()

        # As if the proxy had taken the other RoPE base for a flag that does not matter.
        identity = box.snapshots("m")[-1][1]["identity"]
        for path in box.folder.glob("v2/snapshots/*.json"):
            manifest = json.loads(path.read_text())
            if manifest["identity"] == identity:
                path.unlink()
            else:
                path.write_text(json.dumps(manifest | {"identity": identity}))
        box.start(other)
        assert_prefilled_rightly(conversation, "predicts differently")
        assert "log-probabilities moved" in dealer.log()


def write_adapter(path, seed):
    out, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", 1)
    for part, shape in (("a", (4, 128)), ("b", (128, 4))):
        out.add_tensor(f"blk.0.attn_v.weight.lora_{part}", rng.standard_normal(shape, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def test_a_state_is_restored_only_under_the_adapters_that_made_it(box):
    conversation = saved_conversation(box, "lora")
    conversation.assert_predicts_as_if_cold()

    assert conversation.ask(prose(50), lora=[{"id": 0, "scale": 2}]) < 0.05
    box.unload("lora")
    conversation.assert_predicts_as_if_cold(least_reuse=0.8)

    assert box.dealer.post("/upstream/lora/lora-adapters", [{"id": 0, "scale": 2}]).status == 200
    assert_prefilled_rightly(conversation, "adapters")
    conversation.send(prose(50))
    box.unload("lora")
    conversation.assert_predicts_as_if_cold(least_reuse=0.7)

    box.unload("lora")
    write_adapter(box.dealer.folder / "adapter.gguf", seed=1)
    assert_prefilled_rightly(conversation, "saved with other flags")


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ("full-window", "--swa-full"),
        ("no-checkpoints", "lack the checkpoints"),
        ("old-window", "upgrade llama.cpp"),
        ("old-hybrid", "upgrade llama.cpp"),
    ],
)
def test_a_server_that_cannot_restore_safely_is_left_alone(box, model, why):
    assert_prefilled_rightly(saved_conversation(box, model), "no longer held")
    (line,) = [x for x in box.dealer.log().splitlines() if f"{model}: its KV cache is not" in x]
    assert why in line
    assert not box.snapshots(model)


def test_build_9222_keeps_conversations_of_plain_attention(box):
    conversations = [Conversation(box, "old-plain").send(prose(750)) for _ in range(2)]
    assert conversations[0].ask() >= 0.95
    box.unload("old-plain")
    for conversation in conversations:
        conversation.assert_predicts_as_if_cold()


def test_a_conversation_is_saved_before_its_server_sleeps_and_never_wakes_it(box):
    def is_sleeping():
        return box.dealer.get("/upstream/sleeper/props").json()["is_sleeping"]

    conversation = Conversation(box, "sleeper").send(prose(750))
    eventually(is_sleeping)
    conversation.send()
    assert conversation.reply["timings"]["cache_n"] >= 750
    eventually(is_sleeping)
    time.sleep(1.5)  # past the time for an idle save
    assert is_sleeping()


def test_questions_on_one_document_share_it_and_harm_no_other_conversation(box):
    other, document = saved_conversation(box, "hybrid"), prose(800)
    for number in range(4):
        assert Conversation(box, "hybrid", system=document).ask(prose(10)) >= 0.95 or number == 0
        box.unload("hybrid")
    other.assert_predicts_as_if_cold()


def test_a_system_prompt_that_cannot_be_shared_is_prefilled_twice_only_once(box):
    system = prose(800)
    shares = [Conversation(box, "system-last", system=system).ask(prose(900)) for _ in range(4)]
    assert shares[0] < -0.4
    assert min(shares[2:]) > -0.05
    assert "could not share a system prompt" in box.dealer.log()


def test_weights_that_are_replaced_during_sleep_get_no_snapshot_of_the_old_ones(box):
    conversation = Conversation(box, "light-sleeper").send(prose(750))
    eventually(lambda: box.dealer.get("/upstream/light-sleeper/props").json()["is_sleeping"])
    shutil.copy(box.models / f"{PLAIN}-other.gguf", box.dealer.folder / "weights.gguf")
    assert conversation.send().reply["timings"]["cache_n"] == 0
    assert "one of its files has changed" in box.dealer.log()
