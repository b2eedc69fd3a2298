"""What can be checked of grafana/ without a Grafana server."""

import itertools
import json
import re
import runpy
import typing
from argparse import Namespace
from enum import Enum

import pytest
import yaml
from grafana_foundation_sdk.cog import plugins, runtime
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import prometheus, units
from grafana_foundation_sdk.models.dashboard import Dashboard

from proxy.cli import grafana as command
from proxy.errors import DealerError
from tests.support.grafana import DASHBOARD, GRAFANA

pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")


def fits(value, kind):
    """Whether a value has the type that Grafana's SDK declares. The SDK itself checks nothing."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(fits(item, arguments[-1]) for item in items)
    if issubclass(kind, Enum):
        return value in list(kind)
    if isinstance(value, dict) and hasattr(kind, "from_json"):  # the SDK left it unparsed
        value = kind.from_json(value)
    if not isinstance(value, (int, float) if kind is float else kind):
        return False
    if hasattr(value, "to_json"):
        for name, hint in typing.get_type_hints(type(value)).items():
            assert fits(getattr(value, name), hint), f"{type(value).__name__}.{name}"
    return True


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in leaves(item, (*path, key))}


def validate(dashboard):
    plugins.register_default_plugins()
    parsed = Dashboard.from_json(dashboard)
    assert fits(parsed, Dashboard)
    for panel, given in zip(parsed.panels, dashboard["panels"], strict=True):
        if given["type"] != "row":
            assert runtime.panelcfg_config(given["type"]), "an unknown kind of panel"
            assert all(isinstance(target, prometheus.Dataquery) for target in panel.targets)
            unit = panel.field_config.defaults.unit
            assert unit in vars(units).values() or unit.startswith("suffix:")
    # The SDK drops the keys that it does not know.
    assert leaves(dashboard) - leaves(json.loads(JSONEncoder().encode(parsed))) == set()


def test_the_dashboard_fits_the_types_of_grafana_s_sdk():
    validate(DASHBOARD)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"schemaVersion": 41', '"schemaVersion": "41"'),
        ('"bargauge"', '"bar-gauge"'),
        ('"watth"', '"watt-hours"'),
        ('"mergeValues"', '"mergeValue"'),
        ('"drawStyle": "bars"', '"drawStyle": "bar"'),
        ('"legendFormat"', '"legend"'),
    ],
)
def test_that_check_notices_a_mistake(right, wrong):
    with pytest.raises(AssertionError):
        validate(json.loads(json.dumps(DASHBOARD).replace(right, wrong)))


def test_the_json_is_what_its_source_writes(monkeypatch):
    monkeypatch.syspath_prepend(GRAFANA)
    source = runpy.run_path(str(GRAFANA / "dashboard.py"))
    assert source["DASHBOARD"] == DASHBOARD, "run python grafana/dashboard.py"


def test_panels_fill_the_grid_without_overlap():
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


@pytest.mark.parametrize("settings", ["prometheus.yml", "host.yml"])
def test_grafana_is_told_the_real_scrape_interval(settings):
    scraper = yaml.safe_load((GRAFANA / "prometheus" / settings).read_text())
    provisioned = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yaml").read_text())
    [datasource] = provisioned["datasources"]
    assert datasource["jsonData"]["timeInterval"] == scraper["global"]["scrape_interval"]


def test_the_command_replaces_an_edited_file_only_by_force(tmp_path):
    arguments = Namespace(folder=tmp_path / "new/grafana", force=False)
    assert command.run(arguments) == command.run(arguments) == 0
    edited = arguments.folder / "prometheus/host.yml"
    edited.write_text("mine")
    with pytest.raises(DealerError, match=re.escape(f"{edited}; add --force")):
        command.run(arguments)
    assert edited.read_text() == "mine"
    command.run(Namespace(folder=arguments.folder, force=True))
    assert edited.read_text() == (GRAFANA / "prometheus/host.yml").read_text()
    with pytest.raises(DealerError, match="cannot write"):
        command.run(Namespace(folder=edited, force=True))
