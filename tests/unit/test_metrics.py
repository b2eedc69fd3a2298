from types import SimpleNamespace

from proxy.observe.metrics import MOST_STARTED_AT_ONCE, Metrics
from proxy.records import BackendInfo, BackendKind, Reason


def configured(count):
    place = SimpleNamespace(group="g", is_auto=False)
    models = [
        SimpleNamespace(name=f"m{n}", is_remote=False, deployments=[place]) for n in range(count)
    ]
    metrics = Metrics()
    metrics.configure(SimpleNamespace(models={model.name: model for model in models}))
    return metrics


def series(metrics):
    return sum(len(family.samples) for family in metrics.registry.collect())


def test_unused_models_past_the_first_ones_cost_no_series():
    metrics = configured(2000)
    for n in range(2000):
        remote = BackendInfo(n, f"m{n}", "g", (), BackendKind.REMOTE)
        metrics.launched(remote, Reason.PRELOAD)
        metrics.loaded(remote, 0)
    assert series(metrics) == series(configured(MOST_STARTED_AT_ONCE))


def test_a_later_model_s_counters_are_at_zero_before_its_first_reply():
    metrics, labels = configured(2000), {"model": "m1999", "group": "g"}
    assert metrics.registry.get_sample_value("dealer_decoded_tokens_total", labels) is None
    metrics.launched(BackendInfo(1, "m1999", "g", ()), Reason.REQUEST)
    assert metrics.registry.get_sample_value("dealer_decoded_tokens_total", labels) == 0
