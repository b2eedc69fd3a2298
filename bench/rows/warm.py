"""The next turn of a long conversation, after its model was evicted.

The real llama-server runs SmolLM2-135M on one thread. A conversation of 2,000 tokens gets a reply.
Then, three times, a short request to a conflicting model evicts the first, and the conversation
goes on with one more question, which is timed from request to reply. Replies have 8 tokens.
`no proxy` is never evicted, so no restore could do better.

The evicting request comes at once, so the first one pays for the whole save.
"""

from bench.bodies import followed_up, notes
from bench.client import Reply
from bench.contenders import SWAPPERS, Contender, NeverSwapped
from bench.models import smol_pair
from bench.results import PEER, Line, Target, pick
from bench.run import Run
from bench.workload import ask

REPLY_TOKENS = 8


def measure(run: Run) -> list[Line]:
    model, other = smol_pair()
    tokens = run.size(2000, quick=1200)
    history = notes(run.random(), tokens)

    def come_back(contender: Contender) -> list[tuple[Reply, Reply]]:
        messages, rounds = history, []
        reply = ask(contender, model, messages, REPLY_TOKENS)
        for _ in range(run.repeats):
            eviction = ask(contender, other)
            messages = followed_up(messages, reply, "What opens the window?")
            reply = ask(contender, model, messages, REPLY_TOKENS)
            rounds.append((eviction, reply))
        return rounds

    results = run.each([*SWAPPERS, NeverSwapped], [model, other], come_back)
    turns = {name: [turn for _, turn in rounds] for name, rounds in results.items()}
    first_eviction = {name: [rounds[0][0].seconds] for name, rounds in results.items()}
    label = f"Next turn of {tokens:,} tokens after an eviction, with load and restore"
    return [
        Line(label, "s", pick(turns, lambda turn: turn.seconds), [Target(0.5, PEER)]),
        Line(
            "Tokens reused",
            "%",
            pick(turns, lambda t: t.reused_percent),
            [Target(95, at_least=True)],
        ),
        Line("The first evicting request, with the save (one run)", "s", first_eviction),
    ]
