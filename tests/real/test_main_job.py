"""The main job: real servers swap on four real cards, and /metrics matches their replies."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import reference_box
from tests.support.dealer import eventually

TOKENS = 16
COUNTERS = {
    "generated_tokens": ("predicted_n", 1),
    "generation_seconds": ("predicted_ms", 1000),
    "prompt_tokens": ("prompt_n", 1),
    "prompt_seconds": ("prompt_ms", 1000),
    "cached_tokens": ("cache_n", 1),
    "draft_tokens": ("draft_n", 1),
    "draft_accepted_tokens": ("draft_n_accepted", 1),
}


class User:
    """Asks through the official client, and adds up the `timings` of each model's replies."""

    def __init__(self, dealer, cards):
        self.dealer, self.cards = dealer, cards
        self.client = openai.OpenAI(base_url=f"{dealer.url}/v1", api_key="none", max_retries=0)
        self.totals = defaultdict(Counter)

    def ask(self, model, stream=False):
        reply = self.client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=TOKENS,
            temperature=0,
            stream=stream,
        )
        last = list(reply)[-1] if stream else reply
        assert last.model == model
        assert last.timings["predicted_n"] == TOKENS
        self.totals[model].update(last.timings)

    def ask_together(self, *models):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.ask, models, [True, False]))

    def owners(self):
        """The model on each card, as /metrics has it."""

        def owns(model, card):
            return self.dealer.metric("dealer_card_owner", card=card, model=model)

        return [next((m for m in self.totals if owns(m, card)), None) for card in self.cards]

    def check_counters(self):
        generated = sum(timings["predicted_n"] for timings in self.totals.values())
        eventually(lambda: self.dealer.metric("dealer_generated_tokens_total") >= generated)
        for model, timings in self.totals.items():
            for counter, (key, scale) in COUNTERS.items():
                exported = self.dealer.metric(f"dealer_{counter}_total", model=model)
                assert exported == pytest.approx(timings[key] / scale, rel=1e-9), (model, counter)


def run_main_job(dealer, llama_server, models, rpc_cards):
    """Two of the reference commands serve together, and the third evicts both."""
    pasted = {
        "deepseek": reference_box.DEEPSEEK,
        "gemma": reference_box.GEMMA_ON_ONE_CARD,
        "gemma-pair": reference_box.GEMMA,
        "qwen": reference_box.QWEN,
    }
    served = {
        name: {"cmd": reference_box.runnable(command, llama_server, models, rpc_cards)}
        for name, command in pasted.items()
    }
    user = User(dealer.start({"models": served}, {"LLAMA_ARG_THREADS": "1"}), rpc_cards)

    user.ask_together("gemma", "qwen")
    assert dealer.loaded() == {"gemma", "qwen"}
    assert user.owners() == ["gemma", None, "qwen", "qwen"]

    user.ask("deepseek", stream=True)
    user.ask("deepseek")
    assert dealer.loaded() == {"deepseek"}
    assert user.owners() == ["deepseek"] * 4

    user.ask("gemma-pair")
    assert dealer.loaded() == {"gemma-pair"}
    assert user.owners() == [None, None, "gemma-pair", "gemma-pair"]

    for model, timings in user.totals.items():
        assert 0 < timings["draft_n_accepted"] <= timings["draft_n"], model
    assert user.totals["deepseek"]["cache_n"] > 0
    user.check_counters()
    assert dealer.metric("dealer_evictions_total", reason="conflict") == 3
    assert dealer.metric("dealer_launches_total") == 4


def test_the_reference_commands_run_as_pasted(dealer, llama_server, models, rpc_cards):
    run_main_job(dealer, llama_server, models, rpc_cards)


def swap_on_groups(dealer, command, cards, models, env=None):
    """The same job, with the proxy writing each command's cards. It ends on the model `wide`."""
    tiny = f"{command} -m {models}/tiny-llama.gguf -c 512 -t 1 -np 1 --no-warmup"
    draft = f"-md {models}/tiny-llama.gguf --spec-type draft-simple --spec-draft-p-min 0"
    config = {
        "groups": {
            "solo": {"cards": cards[:1], "split": "none"},
            "pair": {"cards": cards[2:], "split": "tensor"},
            "all": {"cards": cards[::-1], "split": "layer"},
        },
        "models": {
            "single": {"groups": ["solo"], "cmd": f"{tiny} {draft} --spec-draft-n-max 3"},
            "tensor": {"groups": ["pair"], "cmd": tiny},
            "wide": {"groups": ["all"], "cmd": tiny},
        },
    }
    user = User(dealer.start(config, env), cards)

    user.ask_together("single", "tensor")
    assert dealer.loaded() == {"single", "tensor"}
    assert user.owners() == ["single", None, "tensor", "tensor"]

    user.ask("wide", stream=True)
    assert dealer.loaded() == {"wide"}
    assert user.owners() == ["wide"] * 4

    assert user.totals["single"]["draft_n_accepted"] > 0
    user.check_counters()


def test_models_swap_on_groups(dealer, llama_server, models, rpc_cards):
    swap_on_groups(dealer, llama_server, rpc_cards, models)
    assert dealer.metric("dealer_gpu_layers", model="wide") == 7
    assert dealer.metric("dealer_model_layers", model="wide") == 7


def test_an_old_build_answers_rightly(dealer, old_llama_server, models, vulkan_env):
    # The work stays on the CPU, since software Vulkan would first compile shaders for a minute.
    command = f"{old_llama_server} -ngl 0 -ngld 0 --no-op-offload --no-kv-offload"
    swap_on_groups(dealer, command, [f"Vulkan{n}" for n in range(4)], models, vulkan_env)
