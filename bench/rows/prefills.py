"""An agent's day: the tokens prefilled, as a multiple of the fewest that are possible.

Two tiny models with drafts conflict on the real llama-server: a hybrid with one slot for the agent,
and one with a sliding window and the default slots for chats. The day has four agent sessions with
a title request and three tasks each, a subagent in a third of the tasks, and three chats. Tasks and
chat turns are shuffled and sent one at a time, with no pauses. Halfway through, the contender is
restarted. `no proxy` is two servers that are never stopped.

Lengths are a quarter of OpenCode's, and so are the microbatch and the spacing of checkpoints.
--cache-ram holds two or three conversations. Tools are text in the system prompt, because these
models' template drops them.

Prefilled tokens are counted in the backends' logs, so a proxy's own prefills count too. The fewest
possible is each distinct prefix once, with generated tokens free. Each repeat is another day.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from bench.bodies import Message, followed_up, message, prose
from bench.client import BenchError, Reply
from bench.contenders import SWAPPERS, Contender, NeverSwapped
from bench.models import Model, gguf_file, real
from bench.results import Line, Target, pick
from bench.run import Case, Run
from bench.workload import ask

SCALED = {"ctx_size": 16384, "ubatch_size": 128, "checkpoint_min_step": 2048, "cache_ram": 32}
AGENT_PROMPT, SUBAGENT_PROMPT, TITLE_PROMPT = 1850, 1400, 140  # tokens


@dataclass(frozen=True)
class Step:
    """One request: the next message of a conversation, and the length of its reply."""

    model: Model
    conversation: str
    system: str
    text: str
    reply_tokens: int


@dataclass(frozen=True)
class Exchange:
    """A request as it was sent, and its reply."""

    model: Model
    messages: list[Message]
    reply: Reply


def measure(run: Run) -> list[Line]:
    drafted = {**SCALED, "spec_type": "draft-mtp"}
    coder = real("coder", gguf_file("tiny-qwen35-mtp"), parallel=1, **drafted)
    chat = real(
        "chat", gguf_file("tiny-gemma4"), model_draft=gguf_file("tiny-gemma4-mtp"), **drafted
    )

    def one_day(rng: Random) -> dict[str, tuple[int, int]]:
        day = generate(rng, coder, chat, sessions=run.size(4, quick=1), chats=run.size(3, quick=1))
        case = Case([*SWAPPERS, NeverSwapped], [coder, chat], lambda c: _play(c, day))
        (results,) = run.at_once([case])
        with NeverSwapped([coder]) as tokenizer:
            return {
                name: (prefilled, fewest_possible(_tokenized(tokenizer, exchanges)))
                for name, (prefilled, exchanges) in results.items()
            }

    days = run.repeat(one_day)
    multiples = pick(days, lambda day: day[0] / day[1])
    return [
        Line("An agent's day: prefill over the least possible", "x", multiples, [Target(1.1)]),
        Line("Tokens prefilled", "", pick(days, lambda day: day[0])),
    ]


def generate(rng: Random, coder: Model, chat: Model, sessions: int, chats: int) -> list[Step]:
    """Return a day's requests. The steps of one task follow each other."""
    lengths = AGENT_PROMPT, SUBAGENT_PROMPT, TITLE_PROMPT
    agent_prompt, subagent_prompt, title_prompt = (prose(rng, tokens) for tokens in lengths)

    def task(conversation: str, system: str) -> list[Step]:
        results = [rng.randint(40, 300) for _ in range(rng.randint(1, 3))]
        texts = [prose(rng, tokens) for tokens in [rng.randint(20, 120), *results]]
        return [Step(coder, conversation, system, text, rng.randint(8, 24)) for text in texts]

    def title(first: Step) -> Step:
        return Step(first.model, f"title of {first.conversation}", title_prompt, first.text, 4)

    def session(name: str) -> list[list[Step]]:
        tasks = [task(name, agent_prompt) for _ in range(3)]
        for number, steps in enumerate(tasks):
            if rng.random() < 1 / 3:
                steps[1:1] = task(f"subagent {number} of {name}", subagent_prompt)
        tasks[0].insert(0, title(tasks[0][0]))  # OpenCode asks before the first turn
        return tasks

    def conversation(name: str) -> list[list[Step]]:
        lengths = [rng.randint(300, 1500), *(rng.randint(20, 200) for _ in range(2))]
        turns = [[Step(chat, name, "Be helpful.", prose(rng, n), 32)] for n in lengths]
        turns[0].append(title(turns[0][0]))  # a web UI asks after the first answer
        return turns

    threads = [session(f"session {n}") for n in range(sessions)]
    threads += [conversation(f"chat {n}") for n in range(chats)]
    order = [thread for thread in threads for _ in thread]
    rng.shuffle(order)
    return [step for thread in order for step in thread.pop(0)]


def fewest_possible(exchanges: Iterable[tuple[str, list[int], list[int]]]) -> int:
    """Count each distinct prefix of each model's prompts once. What it generated is known too."""
    known: dict[tuple[object, int], int] = {}  # a tree: (node, token) -> next node
    new = 0
    for model, prompt, reply in exchanges:
        node: object = model
        for position, token in enumerate([*prompt, *reply]):
            new += position < len(prompt) and (node, token) not in known
            node = known.setdefault((node, token), len(known))
    return new


def _play(contender: Contender, day: list[Step]) -> tuple[int, list[Exchange]]:
    """Return the tokens that the backends prefilled, and all that was said."""
    latest: dict[str, Exchange] = {}
    exchanges = []
    for number, step in enumerate(day):
        if number == len(day) // 2:
            contender.restart()
        messages = [message("system", step.system), message("user", step.text)]
        if last := latest.get(step.conversation):
            messages = followed_up(last.messages, last.reply, step.text)
        reply = ask(contender, step.model, messages, step.reply_tokens)
        exchanges.append(Exchange(step.model, messages, reply))
        latest[step.conversation] = exchanges[-1]
    prefilled = sum(tokens for tokens, _ in contender.backend_log.prefills())
    if prefilled < sum(exchange.reply.json()["timings"]["prompt_n"] for exchange in exchanges):
        raise BenchError("the backends' logs show fewer prefilled tokens than the replies")
    return prefilled, exchanges


def _tokenized(
    tokenizer: Contender, exchanges: list[Exchange]
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Yield each model's name, prompt and reply. Both models have one vocabulary and template."""
    with tokenizer.client(tokenizer.models[0]) as client:

        def tokens(text: str) -> list[int]:
            return client.call("/tokenize", {"content": text}).json()["tokens"]

        for exchange in exchanges:
            rendered = client.call("/apply-template", {"messages": exchange.messages}).json()
            prompt, reply = tokens(rendered["prompt"]), exchange.reply.json()
            if len(prompt) != reply["usage"]["prompt_tokens"]:
                raise BenchError("a prompt was rendered to another length than its reply says")
            yield exchange.model.name, prompt, tokens(reply["choices"][0]["message"]["content"])
