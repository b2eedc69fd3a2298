"""Request fields that change how a chat template renders the same messages."""

import orjson
import pytest

from proxy.kv.prompt import ANTHROPIC, RESPONSES, head_only, read_prompt, with_extra_params

QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("route", "option"),
    [
        (ANTHROPIC, {"output_config": {"effort": "max"}}),
        (ANTHROPIC, {"extra_params": {"reasoning_effort": "max"}}),
        (RESPONSES, {"reasoning": {"effort": "max"}}),
    ],
)
def test_an_effort_tells_prompts_apart_and_stays_in_the_request_for_their_head(route, option):
    plain = {"messages": QUESTION} if route == ANTHROPIC else {"input": QUESTION}
    head = orjson.loads(head_only(route, orjson.dumps(plain | option)))
    without, asked, of_head = (
        read_prompt(route, with_extra_params(route, fields)).options
        for fields in (plain, plain | option, head)
    )
    assert without != asked == of_head
