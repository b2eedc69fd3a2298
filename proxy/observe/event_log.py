"""Writes one log line for each request and each step of a swap."""

import logging

from proxy.records import BackendInfo, Observer, Outcome, Reason, RequestRecord

log = logging.getLogger("dealer")

_LAUNCH_CAUSES = {
    Reason.REQUEST: "for a request",
    Reason.REPLICA: "as a further copy",
    Reason.PRELOAD: "to preload it",
    Reason.MANUAL: "as asked",
}
_EVICTION_CAUSES = {
    Reason.CONFLICT: "its cards are needed",
    Reason.ABANDONED: "nobody waits for this load, and its cards are needed",
    Reason.TTL: "it has been",
    Reason.MANUAL: "as asked",
    Reason.RELOAD: "its configuration changed",
    Reason.SHUTDOWN: "the proxy is shutting down",
}


class EventLog(Observer):
    def request_ended(self, record: RequestRecord) -> None:
        parts = [f"{record.total_seconds:.2f} s"]
        if record.queue_seconds >= 0.01:
            parts.append(f"waited {record.queue_seconds:.2f} s")
        if usage := record.usage:
            prompt = usage.prompt_tokens + usage.cached_tokens
            parts.append(
                f"{prompt} in ({usage.cached_tokens} cached), {usage.generated_tokens} out"
            )
            if (rate := usage.output_rate) is not None:
                parts.append(f"{rate:.1f} tok/s")
            if (acceptance := usage.acceptance) is not None:
                parts.append(f"{acceptance:.0%} of drafts accepted")
        if record.error:
            parts.append(record.error.partition("\n")[0])
        level = (
            logging.INFO if record.outcome in (Outcome.OK, Outcome.CANCELLED) else logging.WARNING
        )
        head = f"{record.model} {record.route} {record.status} {record.outcome}"
        log.log(level, f"{head}: {', '.join(parts)}")

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        if info.is_loan:
            log.info("lending %s to %s", ",".join(info.cards) or "no card", info.model)
        elif not info.is_remote:
            log.info("loading %s %s", _named(info), _LAUNCH_CAUSES[reason])

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        if not (info.is_loan or info.is_remote):
            log.info("loaded %s in %.2f s", _named(info), seconds)

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        if reason in (Reason.CRASH, Reason.LOAD_FAILED):
            log.error("%s", detail)
        elif info.is_loan:
            log.info("%s has given its cards back", info.model)
        elif not info.is_remote:
            log.info(
                "unloading %s: %s", _named(info), f"{_EVICTION_CAUSES[reason]} {detail}".strip()
            )


def _named(info: BackendInfo) -> str:
    return f"{info.model} on {','.join(info.cards)}" if info.cards else info.model
