"""The real proxy in front of real llama-servers, and conversations to hold with them."""

import contextlib
import json
import random
import re
from itertools import count

import pytest

from proxy.process import procfs
from tests.support.dealer import eventually

PLAIN, WINDOW, HYBRID = KINDS = "tiny-llama", "tiny-gemma3", "tiny-qwen35"
CHAT, ANTHROPIC, RESPONSES = ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
MIN_TOKENS = 400

_WORDS = "the of and to in is that for it as with was on be by at this have from or one had"
_seeds = count()

# Like a reasoning model's template, it opens a thought that later turns leave out.
_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}\
<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
Well,{% endif %}"""


def prose(words):
    """A text of that many tokens, unlike every other."""
    return " ".join(random.Random(next(_seeds)).choices(_WORDS.split(), k=words))


class Box:
    """A proxy whose models each have a card of their own, unless they name a group."""

    def __init__(self, dealer, llama_server, models):
        self.dealer, self.binary, self.models = dealer, llama_server, models
        self.folder = dealer.folder / "kv"
        self.template = dealer.folder / "template.jinja"
        self.template.write_text(_TEMPLATE)

    def model(self, weights, flags="", binary=None, **settings):
        path = self.models / f"{weights}.gguf" if isinstance(weights, str) else weights
        fixed = f"-t 1 -c 8192 --no-warmup --metrics --jinja --chat-template-file {self.template}"
        return {"cmd": f"{binary or self.binary} -m {path} {fixed} {flags}"} | settings

    def config(self, models, **kv_cache):
        models = {name: {"groups": [f"own-{name}"]} | model for name, model in models.items()}
        groups = sorted({group for model in models.values() for group in model["groups"]})
        return {
            "groups": {group: {"cards": [f"CPU{n}"]} for n, group in enumerate(groups)},
            "models": models,
            "kv_cache": {"folder": str(self.folder), "min_tokens": MIN_TOKENS} | kv_cache,
            "timeouts": {"turn": 0},
        }

    def start(self, models, **kv_cache):
        self.dealer.start(self.config(models, **kv_cache))
        return self

    def unload(self, model):
        if self.dealer.states()[model] != "unloaded":
            assert self.dealer.post("/models/unload", {"model": model}).status == 200
        eventually(lambda: self.dealer.states()[model] == "unloaded" and not self.pids(model))

    def pids(self, model):
        """The model's llama-servers, known by the alias that the proxy gives them."""
        needles = (f"\0--alias\0{model}\0".encode(), str(self.dealer.folder).encode())
        commands = ((pid, procfs.read(pid, "cmdline")) for pid in procfs.pids())
        return [pid for pid, command in commands if all(n in command for n in needles)]

    def prefilled(self, model):
        """The tokens that the model's server has prefilled, for the proxy's own calls too."""
        return self.server_count("prompt_tokens", model)

    def server_count(self, name, model):
        if self.dealer.states()[model] != "loaded":
            return 0
        text = self.dealer.get(f"/upstream/{model}/metrics").data.decode()
        return float(re.search(rf"^llamacpp:{name}_total (\S+)", text, re.MULTILINE)[1])

    def count(self, name, model):
        return self.dealer.metric(f"dealer_kv_{name}_total", model=model) or 0

    def snapshots(self, model, folder=None):
        """The state file and manifest of each sealed snapshot but the references, oldest first."""
        found = []
        for path in (folder or self.folder).glob("v2/snapshots/*.json"):
            with contextlib.suppress(FileNotFoundError):
                manifest = json.loads(path.read_text())
                if manifest["model"] == model and not manifest["prediction"]:
                    found.append((path.with_suffix(".state"), manifest))
        return sorted(found, key=lambda snapshot: snapshot[1]["created"])

    def last_miss(self):
        requests = self.dealer.get("/api/history").json()["requests"]
        return max(requests, key=lambda request: request["id"])["cache_miss"]


class Conversation:
    """A client on one route, which sends each reply back without the thought that opened it."""

    def __init__(self, box, model, route=CHAT, system=None, tool=None):
        self.box, self.model, self.route = box, model, route
        self.system, self.tool = system or prose(5), tool
        self.messages, self.prompt_tokens = [], 0

    def ask(self, question=None, tokens=4, **more):
        """Send the next turn, and return the share of its prompt that was not prefilled."""
        before = self.box.prefilled(self.model)
        self.send(question, tokens, **more)
        return 1 - (self.box.prefilled(self.model) - before) / self.prompt_tokens

    def send(self, question=None, tokens=4, **more):
        self.messages.append({"role": "user", "content": question or "Go on."})
        response = self.box.dealer.post(self.route, self.body(tokens) | more)
        assert response.status == 200, response.data
        self.reply = reply = response.json()
        usage = reply["usage"]
        if self.route == CHAT:
            text, self.prompt_tokens = (
                reply["choices"][0]["message"]["content"],
                usage["prompt_tokens"],
            )
        elif self.route == ANTHROPIC:
            text = reply["content"][0]["text"]
            self.prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        else:
            text, self.prompt_tokens = (
                reply["output"][0]["content"][0]["text"],
                usage["input_tokens"],
            )
        self.messages.append({"role": "assistant", "content": text})
        return self

    def body(self, tokens):
        body = {"model": self.model, "temperature": 0}
        described, schema = {"name": "read", "description": self.tool}, {"type": "object"}
        if self.route == CHAT:
            tool = {"type": "function", "function": described | {"parameters": schema}}
            system = {"role": "system", "content": self.system}
            body |= {"messages": [system, *self.messages], "max_tokens": tokens}
        elif self.route == ANTHROPIC:
            tool = described | {"input_schema": schema}
            body |= {"system": self.system, "messages": self.messages, "max_tokens": tokens}
        else:
            tool = {"type": "function", "parameters": schema} | described
            items = [{"type": "message"} | message for message in self.messages]
            body |= {"instructions": self.system, "input": items, "max_output_tokens": tokens}
        return body | ({"tools": [tool]} if self.tool else {})

    def assert_predicts_as_if_cold(self, least_reuse=0.95, **more):
        """Send the next turn, and then again without any cache. Only for the chat route."""
        more |= {"logprobs": True, "top_logprobs": 5}
        assert self.ask(**more) >= least_reuse
        warm = self.logprobs()
        del self.messages[-2:]
        assert self.ask(cache_prompt=False, **more) <= 0
        assert warm == pytest.approx(self.logprobs(), abs=0.05)

    def logprobs(self):
        first = self.reply["choices"][0]["logprobs"]["content"][0]
        return [candidate["logprob"] for candidate in first["top_logprobs"]]
