from proxy.observe.history import REQUESTS_KEPT, SPANS_KEPT, Journal
from proxy.records import BackendInfo, Outcome, Reason, RequestRecord, Usage


def test_old_requests_are_forgotten_but_still_counted():
    journal = Journal()
    record = RequestRecord("a", "g", "/", Outcome.OK, 200, 0, None, 1, Usage(generated_tokens=2))
    for _ in range(REQUESTS_KEPT + 50):
        journal.request_ended(record)
    assert len(journal.requests_after(0)) == REQUESTS_KEPT
    assert len(journal.requests_after(journal.latest - 3)) == 3
    assert journal.totals["a", "g"].generated_tokens == 2 * (REQUESTS_KEPT + 50)


def test_a_span_is_news_at_each_change_and_an_open_one_is_never_forgotten():
    journal, resident = Journal(), BackendInfo(0, "resident", "g", ("A",))
    journal.launched(resident, Reason.PRELOAD)
    for launch in range(1, SPANS_KEPT + 50):
        info = BackendInfo(launch, "visitor", "h", ("B",))
        journal.launched(info, Reason.REQUEST)
        journal.stopped(info)
    assert len(journal.spans_after(0)) == SPANS_KEPT + 1
    seen = journal.latest
    assert journal.spans_after(seen) == []
    journal.evicting(resident, Reason.TTL, "")
    [span] = journal.spans_after(seen)
    assert (span.model, span.stop_reason, span.stopped) == ("resident", Reason.TTL, None)
