"""The dashboard's panels. After a change, run `python grafana/dashboard.py` to write its JSON."""

import json
from pathlib import Path

from panels import COLOURS, annotation, bars, dashboard, lines, stacks, timeline

MODEL = 'model=~"$model"'
TOKENS_PER_SECOND = "suffix:tok/s"


def rate(counter: str, by: str = "model") -> str:
    return f"sum by ({by}) (rate(dealer_{counter}{{{MODEL}}}[$__rate_interval]))"


def increase(counter: str, by: str = "model", window: str = "$__range") -> str:
    return f"sum by ({by}) (increase(dealer_{counter}{{{MODEL}}}[{window}]))"


def now(gauge: str, by: str = "model") -> str:
    return f"sum by ({by}) (dealer_{gauge}{{{MODEL}}})"


def per(amount: str, base: str) -> str:
    """Divide, and leave a gap where the base is 0, as for an idle model."""
    return f"{amount} / ({base} > 0)"


def speed(tokens: str, seconds: str) -> str:
    return per(rate(tokens, "model, group"), rate(seconds, "model, group"))


def quantiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_seconds_bucket", "model, le")
    return {
        "{{model}} median": f"histogram_quantile(0.5, {buckets}) >= 0",
        "{{model}} p95": f"histogram_quantile(0.95, {buckets}) >= 0",
    }


def counted(counter: str, by: str) -> str:
    return f"round({increase(counter, f'model, {by}', '$__interval')}) > 0"


def by_card(gauge: str) -> dict[str, str]:
    return {"{{card}}": f"max by (card) (dealer_card_{gauge})"}


def cards_called(state: str, condition: str) -> str:
    cards = f"max by (card) (dealer_card_owners) {condition}"
    return f'label_replace({cards}, "state", "{state}", "", "")'


def card_states() -> str:
    """Give each card one `state`, in which a model of the configuration has a colour's index."""
    owners = "max by (card, model) (dealer_card_owner)"
    index = f"{owners} * on (model) group_left max by (model) (dealer_model_index)"
    labelled = f'count_values by (card, model) ("colour", {index} % {len(COLOURS)})'
    return " or on (card) ".join(
        [
            cards_called("(free)", "== 0"),
            cards_called("(shared)", "> 1"),
            f'label_join({labelled}, "state", ":", "colour", "model")',
            f'label_join({owners}, "state", "", "model")',
        ]
    )


def setup_changes() -> str:
    """Find the loads whose build or flags differ from those of the model's previous load."""
    loads = f"dealer_backend_loaded_timestamp_seconds{{{MODEL}}}"
    previous = f"topk by (model, group) (1, last_over_time({loads}[7d] offset $__interval))"
    return f"({loads} unless {previous}) and on (model, group) {previous}"


AT_A_GLANCE = [
    timeline(
        "Who holds each card",
        "A model owns a card from before its load until its process has gone.",
        card_states(),
        band="card",
        width=9,
    ),
    lines(
        "How fast is each model",
        "Output speed of one reply, counted when it ends. Live is an estimate while it streams. "
        "A server that measures no speed gets one by the proxy's clock.",
        TOKENS_PER_SECOND,
        {
            "{{model}} on {{group}}": speed("decoded_tokens_total", "generation_seconds_total"),
            "{{model}} by the proxy's clock": per(
                rate("clocked_tokens_total"), rate("clocked_seconds_total")
            ),
            "{{model}} live": now("live_tokens_per_second"),
        },
        width=5,
    ),
    lines(
        "Is drafting paying off",
        "Tokens gained from each pass of the main model; 1 is no gain. "
        "Acceptance is the share of drafted tokens that were kept.",
        "none",
        {
            "{{model}} accepted length": per(
                rate("decoded_tokens_total"), rate("decode_steps_total")
            )
            + f" and {rate('draft_tokens_total')} > 0",
            "{{model}} acceptance": per(
                rate("draft_accepted_tokens_total"), rate("draft_tokens_total")
            ),
        },
        width=5,
        right_axis=("B", "percentunit"),
    ),
    lines(
        "Is anyone waiting",
        "The most requests that waited for cards, a load or a slot.",
        "none",
        {
            "{{model}}": "sum by (model) "
            f"(max_over_time(dealer_queued_requests{{{MODEL}}}[$__rate_interval]))"
        },
        width=5,
    ),
]

TRAFFIC = [
    lines(
        "Prefill speed",
        "Prompt tokens that were not cached, over the time that they took.",
        TOKENS_PER_SECOND,
        {"{{model}} on {{group}}": speed("prefilled_tokens_total", "prompt_seconds_total")},
    ),
    lines(
        "Throughput",
        "Tokens generated, idle time included. A reply counts when it ends.",
        TOKENS_PER_SECOND,
        {"{{model}}": rate("generated_tokens_total")},
    ),
    lines("Running", "Requests at a backend.", "none", {"{{model}}": now("running_requests")}),
    stacks(
        "Requests",
        "By how they ended.",
        {"{{model}} {{outcome}}": counted("requests_total", "outcome")},
    ),
]

TUNING = [
    bars(
        "Acceptance by draft position",
        "In this time range: the share of drafts that were accepted up to this token. "
        "Shorten the draft to where it falls off, and lengthen it if the last is still high.",
        "percentunit",
        {
            "{{model}} token {{position}}": "sort_desc("
            f"{increase('drafts_accepted_at_position_total', 'model, position')}"
            f" / on (model) group_left () ({increase('drafts_total')} > 0))"
        },
    ),
    timeline(
        "Build and flags",
        "The build, and a digest of the flags, that each model was last loaded with. "
        "`llama-dealer history MODEL` compares their speeds.",
        f'label_join(label_join(dealer_backend_info{{{MODEL}}}, "backend", " on ", "model", '
        '"group"), "state", " ", "build", "flags_digest")',
        band="backend",
    ),
]

LATENCY = [
    stacks(
        "Where a request's time goes",
        "The mean request, counted when it ends: waiting for cards, a load and a slot, "
        "restoring its conversation, prefill and output.",
        {
            "{{phase}}": increase("request_phase_seconds_total", "phase", "$__interval")
            + " / on () group_left () "
            + f"({increase('request_duration_seconds_count', '', '$__interval')} > 0)"
        },
        unit="s",
    ),
    lines(
        "Time to first token",
        "From a streamed request's arrival, so waiting and loading count.",
        "s",
        quantiles("time_to_first_token"),
    ),
    lines("Queue wait", "Waiting for cards, a load and a slot.", "s", quantiles("queue_wait")),
    lines("Duration", "From arrival to the reply's end.", "s", quantiles("request_duration")),
]

SWAPS = [
    stacks(
        "Launches",
        "Backends started, by reason.",
        {"{{model}} {{reason}}": counted("launches_total", "reason")},
    ),
    stacks(
        "Evictions",
        "Backends stopped, by reason. A conflict is a swap.",
        {"{{model}} {{reason}}": counted("evictions_total", "reason")},
    ),
    bars(
        "Load time",
        "The mean since the proxy started, from launch to ready.",
        "s",
        {"{{model}}": per(now("load_seconds_sum"), now("load_seconds_count"))},
    ),
    lines(
        "Layers on GPU",
        "Below 100%, part of the model runs on the CPU.",
        "percentunit",
        {
            "{{model}} on {{group}}": per(
                now("gpu_layers", "model, group"), now("model_layers", "model, group")
            )
        },
    ),
]

KV_CACHE = [
    lines(
        "Prompt cache reuse",
        "The share of prompt tokens that needed no prefill.",
        "percentunit",
        {
            "{{model}}": per(
                rate("cached_tokens_total"),
                f"{rate('cached_tokens_total')} + {rate('prompt_tokens_total')}",
            )
        },
    ),
    bars(
        "Conversations carried over swaps",
        "In this time range. A restored conversation is a hit if the next reply reused it.",
        "none",
        {
            f"{{{{model}}}} {kind}": f"round({increase(f'kv_{kind}_total')})"
            f" and {increase('kv_saves_total')} + {increase('kv_restore_seconds_total')} > 0"
            for kind in ("saves", "hits", "misses")
        },
    ),
    bars(
        "Time that carrying over saved",
        "In this time range: the prefill that it spared, estimated, and what it cost.",
        "s",
        {
            "{{model}} spared": f"{increase('kv_saved_seconds_total')} > 0",
            "{{model}} spent": f"{increase('kv_save_seconds_total')}"
            f" + {increase('kv_restore_seconds_total')} > 0",
        },
    ),
    lines(
        "Snapshots on disk",
        "What is on disk stays within kv_cache.budget. What is written wears an SSD.",
        "bytes",
        {
            "on disk": "sum(dealer_kv_disk_bytes)",
            "written in the last hour": increase("kv_written_bytes_total", "", "1h"),
        },
    ),
]

CARDS = [
    lines(
        "VRAM in use",
        "As a share of the card's memory.",
        "percentunit",
        {"{{card}}": "max by (card) (dealer_card_vram_used_bytes / dealer_card_vram_size_bytes)"},
    ),
    lines("Load", "A sleeping card is not read.", "percentunit", by_card("busy_ratio")),
    lines("Power", "A sleeping card is not read.", "watt", by_card("power_watts")),
]

HEAT_AND_ENERGY = [
    lines(
        "Temperature",
        "Of each sensor. A sleeping card is not read.",
        "celsius",
        {"{{card}} {{sensor}}": "max by (card, sensor) (dealer_card_sensor_celsius)"},
    ),
    lines(
        "Degrees below the limit",
        "Of the sensor that is nearest to its own limit. At 0 the card slows itself down.",
        "celsius",
        {
            "{{card}}": "clamp_min(min by (card) "
            "(dealer_card_sensor_limit_celsius - dealer_card_sensor_celsius), 0)"
        },
    ),
    bars(
        "Tokens per watt-hour",
        "In this time range: tokens generated over the energy of the cards that the model held, "
        "loading and idle time included.",
        "suffix:tok/Wh",
        {
            "{{model}} on {{group}}": per(
                f"3600 * {increase('generated_tokens_total', 'model, group')}",
                increase("energy_joules_total", "model, group"),
            )
        },
    ),
    bars(
        "Energy by card",
        "In this time range.",
        "watth",
        {"{{card}}": "sum by (card) (increase(dealer_card_energy_joules_total[$__range])) / 3600"},
    ),
]

ROWS = {
    "At a glance": AT_A_GLANCE,
    "Traffic": TRAFFIC,
    "Latency": LATENCY,
    "Tuning": TUNING,
    "Swaps": SWAPS,
    "KV cache": KV_CACHE,
    "Cards": CARDS,
    "Heat and energy": HEAT_AND_ENERGY,
}

CHANGES = annotation(
    "Build or flags changed",
    setup_changes(),
    title="{{model}} on {{group}}",
    text="build {{build}}, flags {{flags_digest}}",
)
DASHBOARD = dashboard(ROWS, [CHANGES])

if __name__ == "__main__":
    path = Path(__file__).parent / "dashboards" / "llama-dealer.json"
    path.write_text(json.dumps(DASHBOARD, indent=2) + "\n")
