"""A real Prometheus scrapes the proxy under traffic, and answers every query in grafana/."""

import math
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3
import yaml

from tests.support.dealer import Dealer, eventually, free_port
from tests.support.grafana import CHANGES, DASHBOARD, GRAFANA, PANELS
from tests.support.programs import need
from tests.support.sysfs import GIB, four_cards

KEY = "the-shared-key"
STEP = 0.25
WATTS = 180
TARGETS = {(p["title"], t["legendFormat"]): t for p in PANELS for t in p["targets"]}
RULES = yaml.safe_load((GRAFANA / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def promtool(*arguments, **options):
    command = [need("promtool", "prometheus"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def write_settings(folder, address):
    """The shipped configuration, with this test's address and key, and faster scrapes."""
    settings = yaml.safe_load((GRAFANA / "prometheus/prometheus.yml").read_text())
    [job] = settings["scrape_configs"]
    job["static_configs"] = [{"targets": [address]}]
    job["authorization"]["credentials_file"] = str(folder / "key")
    settings["global"]["scrape_interval"] = "500ms"
    (folder / "key").write_text(KEY)
    shutil.copy(GRAFANA / "prometheus/alerts.yml", folder)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    return folder / "prometheus.yml"


class Prometheus:
    def __init__(self, folder, dealer):
        self.dealer = dealer
        self.url = f"http://127.0.0.1:{free_port()}"
        self.start, self.end = time.time(), None
        self.process = subprocess.Popen(
            [
                need("prometheus"),
                f"--config.file={write_settings(folder, dealer.url.removeprefix('http://'))}",
                f"--storage.tsdb.path={folder / 'data'}",
                f"--web.listen-address={self.url.removeprefix('http://')}",
            ]
        )

    def ask(self, route, **fields):
        reply = urllib3.request("GET", f"{self.url}/api/v1/{route}", fields=fields, timeout=30)
        assert reply.status == 200, reply.data
        return reply.json()["data"]

    def scrape(self):
        """Returns once Prometheus has seen the proxy as it is now."""
        since = time.time()

        def seen():
            assert self.process.poll() is None
            try:
                return self.ask("query", query=f"timestamp(up) > {since} and up == 1")["result"]
            except (urllib3.exceptions.HTTPError, AssertionError):  # it is still starting
                return False

        eventually(seen, 60, "a scrape")

    def panel(self, title, legend, model=".*"):
        """Each series' labels and its values by time, asked for as Grafana asks."""
        return self.series(TARGETS[title, legend], model)

    def series(self, target, model=".*", interval="10s"):
        variables = {"model": model, "__rate_interval": "10s", "__interval": interval}
        variables["__range"] = f"{math.ceil(self.end - self.start)}s"
        query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"])
        if target.get("range", True):
            data = self.ask("query_range", query=query, start=self.start, end=self.end, step=STEP)
        else:
            data = self.ask("query", query=query, time=self.end)
        return [
            (series["metric"], {t: float(v) for t, v in series.get("values") or [series["value"]]})
            for series in data["result"]
        ]

    def values(self, *arguments):
        return [value for _, values in self.panel(*arguments) for value in values.values()]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, llama_server, models):
    """Prometheus after the traffic. Stand-ins hold the ROCm cards of a built sysfs tree."""
    need("prometheus")
    folder = tmp_path_factory.mktemp("prometheus")
    machine = four_cards(folder / "machine")
    machine.gpus[0].set(vram_used=8 * GIB, busy_percent=90, watts=WATTS, celsius=70)
    machine.gpus[0].heat(junction=91, memory=80)
    tiny = models / "tiny-llama.gguf"
    real = f"{llama_server} --model {tiny} --threads 1 --ctx-size 2048"
    drafting = real.replace("tiny-llama", "tiny-qwen35-mtp") + " --spec-type draft-mtp"
    with Dealer(folder / "dealer", machine.env) as dealer:
        standin = dealer.standin(f"--model {tiny}")
        config = {
            "api_keys": [KEY],
            "kv_cache": {"min_tokens": 50},
            "groups": {name: {"cards": [name]} for name in ("CPU0", "ROCm0", "ROCm1")},
            "models": {
                "plain": {"groups": ["CPU0"], "cmd": real},
                "drafting": {"groups": ["CPU0"], "cmd": f"{drafting} --spec-draft-n-max 3"},
                "gpu": {"groups": ["ROCm0"], "cmd": standin, "kv_cache": False},
                "rival": {"groups": ["ROCm0"], "cmd": standin, "kv_cache": False},
                "half": {"groups": ["ROCm1"], "cmd": standin, "vram": "1GiB"},
                "other-half": {"groups": ["ROCm1"], "cmd": standin, "vram": "1GiB"},
            },
        }
        dealer.start(config)
        prometheus = Prometheus(folder, dealer)
        try:
            prometheus.scrape()
            converse(dealer, prometheus.scrape)
            contend(dealer, prometheus.scrape)
            for flags in (" --batch-size 256", ""):
                config["models"]["plain"]["cmd"] = real + flags
                dealer.reload(config)
                body = {"model": "plain", "prompt": "a", "max_tokens": 1}
                assert dealer.post("/v1/completions", body).status == 200
                prometheus.scrape()
            with machine.gpus[1].hung():
                eventually(lambda: dealer.metric("dealer_card_silent", card="ROCm1"))
                prometheus.scrape()
            prometheus.end = time.time() + STEP  # so that the last step follows the last scrape
            yield prometheus
        finally:
            prometheus.process.terminate()
            prometheus.process.wait(30)


def converse(dealer, scrape):
    """On the real llama-server, one conversation goes on after a swap."""
    messages = [{"role": "user", "content": "Count on: " + "one two three " * 60}]
    for model in ("plain", "drafting", "drafting", "plain"):
        body = {"model": model, "messages": messages, "max_tokens": 24, "temperature": 0}
        reply = dealer.post("/v1/chat/completions", body | {"stream": True})
        assert reply.data.endswith(b"[DONE]\n\n")
        scrape()


def contend(dealer, scrape):
    """Two models share a card, and a request waits behind a stream."""
    for model in ("half", "other-half", "gpu"):
        assert dealer.chat(model).status == 200
    # The stand-in has no counters, so this reply's speed comes from the proxy's clock.
    body = {"model": "gpu", "messages": [], "stream": True, "x": {"tokens": 20, "pause": 0.01}}
    assert dealer.post("/v1/messages", body).status == 200
    eventually(lambda: dealer.metric("dealer_energy_joules_total", model="gpu"))
    scrape()
    with ThreadPoolExecutor() as pool:
        with dealer.chat("gpu", stream=True, tokens=100_000, pause=0.02):
            waiting = pool.submit(dealer.chat, "rival", tokens=101)
            eventually(lambda: dealer.metric("dealer_queued_requests"))
            eventually(lambda: dealer.metric("dealer_live_tokens_per_second"))
            used = dealer.metric("dealer_energy_joules_total", model="gpu")
            eventually(lambda: dealer.metric("dealer_energy_joules_total", model="gpu") > used)
            scrape()
        assert waiting.result().status == 200
    scrape()


@pytest.mark.parametrize(("title", "legend"), TARGETS)
def test_every_query_has_data_and_the_labels_of_its_legend(prometheus, title, legend):
    values = prometheus.values(title, legend)
    assert values and all(map(math.isfinite, values))
    assert max(values) == 0 if legend.endswith("misses") else max(values) > 0
    for labels, _ in prometheus.panel(title, legend):
        assert set(re.findall(r"{{(\w+)}}", legend)) <= set(labels)


def test_the_timeline_gives_each_card_one_state_at_a_time(prometheus):
    states = {}
    for labels, values in prometheus.panel("Who holds each card", ""):
        for moment in values:
            band = states.setdefault(labels["card"], {})
            assert moment not in band
            band[moment] = labels["state"]
    assert {"(free)", "0:plain", "1:drafting"} == set(states["CPU0"].values())
    assert {"(free)", "2:gpu", "3:rival"} == set(states["ROCm0"].values())
    assert states["ROCm1"][max(states["ROCm1"])] == "(shared)"


def test_only_a_change_of_flags_is_annotated_also_a_change_back(prometheus):
    marks = prometheus.series(CHANGES, interval="500ms")
    assert [labels["model"] for labels, _ in marks] == ["plain", "plain"]
    assert len({labels["flags_digest"] for labels, _ in marks}) == 2
    for labels, values in marks:
        assert labels["build"] and len(values) <= 0.5 / STEP + 1
        assert set(re.findall(r"{{(\w+)}}", str(CHANGES))) <= set(labels)


def test_acceptance_falls_with_the_position_and_adds_up_to_the_replies(prometheus):
    bars = prometheus.panel("Acceptance by draft position", "{{model}} token {{position}}")
    shares = {labels["position"]: max(values.values()) for labels, values in bars}
    assert 1 >= shares["1"] >= shares["2"] >= shares["3"] and len(shares) == 3
    metric = prometheus.dealer.metric
    by_position = metric("dealer_drafts_accepted_at_position_total", model="drafting")
    assert by_position == metric("dealer_draft_accepted_tokens_total", model="drafting") > 0


def test_the_phases_add_up_to_the_duration(prometheus):
    metric = prometheus.dealer.metric
    phases = metric("dealer_request_phase_seconds_total", model="rival")
    assert phases == pytest.approx(metric("dealer_request_duration_seconds_sum", model="rival"))
    assert metric("dealer_request_phase_seconds_total", model="rival", phase="cards") > 0


def test_the_clock_s_speed_is_kept_apart_from_measured_ones(prometheus):
    clocked = prometheus.panel("How fast is each model", "{{model}} by the proxy's clock")
    assert [labels["model"] for labels, _ in clocked] == ["gpu"]
    assert prometheus.dealer.metric("dealer_decoded_tokens_total", model="gpu") < (
        prometheus.dealer.metric("dealer_generated_tokens_total", model="gpu")
    ) - prometheus.dealer.metric("dealer_clocked_tokens_total", model="gpu")


def test_a_hung_card_loses_only_its_own_readings(prometheus):
    power = {labels["card"]: values for labels, values in prometheus.panel("Power", "{{card}}")}
    assert max(power["ROCm1"]) < max(power["ROCm0"])


def test_the_panels_show_the_values_that_went_in(prometheus):
    assert set(prometheus.values("Degrees below the limit", "{{card}}")) == {9}
    speeds = prometheus.values("How fast is each model", "{{model}} on {{group}}", "rival")
    assert speeds and speeds == pytest.approx([100 / 0.05] * len(speeds))
    assert max(prometheus.values("Power", "{{card}}")) == WATTS
    assert max(prometheus.values("VRAM in use", "{{card}}")) == 0.25
    lengths = prometheus.panel("Is drafting paying off", "{{model}} accepted length")
    assert [labels["model"] for labels, _ in lengths] == ["drafting"]

    # Prometheus extrapolates each increase, so a run of seconds can only check the unit.
    tokens = prometheus.dealer.metric("dealer_generated_tokens_total", model="gpu")
    joules = prometheus.dealer.metric("dealer_energy_joules_total", model="gpu")
    [shown] = prometheus.values("Tokens per watt-hour", "{{model}} on {{group}}", "gpu")
    assert 1 / 30 < shown / (3600 * tokens / joules) < 30


def test_the_model_variable_lists_every_model(prometheus):
    [query] = [v["query"] for v in DASHBOARD["templating"]["list"] if v["name"] == "model"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    listed = prometheus.ask(f"label/{label}/values", **{"match[]": metric})
    assert set(listed) == set(prometheus.dealer.states())


def test_the_alerts_are_loaded_and_read_series_that_exist(prometheus):
    [group] = prometheus.ask("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
    for rule in RULES:
        selectors = re.findall(r"\b(?:up|dealer_\w+)(?:{.*?})?", rule["expr"])
        assert selectors
        for selector in selectors:
            assert prometheus.ask("series", **{"match[]": selector}), selector


def test_promtool_accepts_the_metrics(prometheus):
    exposition = prometheus.dealer.get("/metrics").data.decode()
    assert "dealer_draft_tokens_total" in exposition
    promtool("check", "metrics", input=exposition)


def test_promtool_accepts_the_configuration_and_its_rules(tmp_path):
    promtool("check", "config", write_settings(tmp_path, "dealer:8080"))


def test_each_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alerts_test.yml")
    promtool("test", "rules", cases)
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == {r["alert"] for r in RULES}
