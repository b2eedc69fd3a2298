"""What can be read under /api. Readers poll, so nothing is kept or queued for any of them."""

import re
from functools import partial
from typing import Any

from aiohttp import web

from proxy.api.responses import json_response
from proxy.api.services import Services
from proxy.api.status_snapshot import Snapshot
from proxy.errors import bad_request
from proxy.observe.history import Entry
from proxy.observe.log_buffer import LINES_KEPT, PROXY

_USAGE_FIGURES = (
    *("prompt_tokens", "cached_tokens", "generated_tokens"),
    *("prefill_rate", "output_rate", "acceptance", "cache_reuse"),
)
_WORTH_COMPRESSING = 16 << 10


def routes(services: Services) -> list[web.RouteDef]:
    return [
        web.get("/api/status", partial(_status, services)),
        web.get("/api/history", partial(_history, services)),
        web.get("/api/logs", partial(_logs, services)),
    ]


async def _status(services: Services, request: web.Request) -> web.Response:
    return _fresh(Snapshot(services).whole())


async def _history(services: Services, request: web.Request) -> web.Response:
    journal, after = services.journal, _after(request)
    return _fresh(
        {
            "latest": journal.latest,
            "requests": [_request(entry) for entry in journal.requests_after(after)],
            "spans": journal.spans_after(after),
        }
    )


async def _logs(services: Services, request: web.Request) -> web.Response:
    log_buffer, after = services.dispatcher.facilities.log_buffer, _after(request)
    if "model" in request.query:
        targets = services.catalog.resolve(request.query["model"])
        sources = {target.model.name for target in targets}
        lines = sorted(line for source in sources for line in log_buffer.after(after, source))
    else:
        lines = log_buffer.after(after, None if "all" in request.query else PROXY)
    return _fresh(
        {
            "started": services.journal.started,
            "latest": lines[-1].number if lines else after,
            "overflowed": after > 0 and len(lines) >= LINES_KEPT,
            "lines": [
                {"at": line.at, "model": line.source or None, "text": line.text}
                for line in lines[-LINES_KEPT:]
            ],
        }
    )


def _request(entry: Entry) -> dict[str, Any]:
    record = entry.record
    return {
        "number": entry.number,
        "at": entry.at,
        "model": record.model,
        "group": record.group,
        "route": record.route,
        "outcome": record.outcome,
        "status": record.status,
        "error": record.error or None,
        "queue_seconds": record.queue_seconds,
        "first_token_seconds": record.first_token_seconds,
        "total_seconds": record.total_seconds,
        **{name: record.usage and getattr(record.usage, name) for name in _USAGE_FIGURES},
    }


def _after(request: web.Request) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query.get("after", "0")):
        raise bad_request("`after` must be the `latest` of an earlier answer")
    return int(text)


def _fresh(value: object) -> web.Response:
    response = json_response(value, headers={"Cache-Control": "no-store"})
    if (response.content_length or 0) > _WORTH_COMPRESSING:
        response.enable_compression()
    return response
