"""The compose file, as the real Docker Compose reads it. No container is started."""

import json
import os
import shutil
import subprocess
from argparse import Namespace
from pathlib import Path

import pytest
import yaml

from proxy.cli import grafana as grafana_command
from proxy.config.schema import Timeouts
from proxy.paths import cache_folder
from proxy.tools.demo.fetch import install_from_conda
from tests.support.grafana import GRAFANA

COMPOSE_VERSION = "5.5.1"
COMPOSE_PREFIX = cache_folder(os.environ) / "tests" / f"docker-compose-{COMPOSE_VERSION}"
FILLED_IN = {"DEALER_API_KEY": "the-key", "GRAFANA_PASSWORD": "the-password", "RENDER_GID": "109"}


@pytest.fixture
def compose(tmp_path):
    """Runs `docker compose config` on a copy of .env.example, with these variables on top."""
    install_from_conda(f"docker-compose =={COMPOSE_VERSION}", COMPOSE_PREFIX)
    env_file = shutil.copy(GRAFANA / ".env.example", tmp_path / ".env")
    command = [COMPOSE_PREFIX / "bin/docker-compose", "--env-file", env_file]
    return lambda file=GRAFANA / "compose.yaml", **variables: subprocess.run(
        [*command, "--file", file, "config", "--format", "json"],
        env={"PATH": os.defpath, "HOME": str(tmp_path), **variables},
        capture_output=True,
        text=True,
    )


def project_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def mounts(service):
    return {volume["target"]: volume for volume in service["volumes"]}


def host_path(service, inside):
    """The file on the host that a container sees at this path."""
    [path] = [
        Path(volume["source"], Path(inside).relative_to(target))
        for target, volume in mounts(service).items()
        if Path(inside).is_relative_to(target)
    ]
    return path


@pytest.mark.parametrize(
    ("gpu", "tag", "devices"),
    [
        ("rocm", "server-rocm", ["/dev/kfd", "/dev/dri"]),
        ("vulkan", "server-vulkan", ["/dev/dri"]),
        ("cuda", "server-cuda", []),
        ("cpu", "server", []),
    ],
)
def test_one_variable_picks_the_image_and_the_devices(compose, gpu, tag, devices):
    variables = FILLED_IN | {"GPU": gpu, "RENDER_GID": "109" if devices else ""}
    dealer = project_of(compose(**variables))["services"]["dealer"]
    assert dealer["build"]["args"] == {"LLAMA_TAG": tag}
    assert Path(dealer["build"]["context"]) == GRAFANA.parent
    assert [device["source"] for device in dealer.get("devices", [])] == devices
    assert dealer.get("group_add") == (["109"] if devices else None)
    assert (
        ("nvidia" in json.dumps(dealer.get("deploy"))) == (gpu == "cuda") == ("shm_size" in dealer)
    )


@pytest.mark.parametrize("variable", FILLED_IN)
def test_there_is_no_default_for_a_secret_or_the_render_group(compose, variable):
    result = compose(**FILLED_IN | {variable: ""})
    assert result.returncode != 0
    assert variable in result.stderr


def test_everything_is_published_on_loopback(compose):
    services = project_of(compose(**FILLED_IN))["services"]
    published = {name: [p["host_ip"] for p in s["ports"]] for name, s in services.items()}
    assert published == {name: ["127.0.0.1"] for name in ("dealer", "prometheus", "grafana")}


def test_prometheus_scrapes_the_proxy_with_the_proxys_key(compose):
    project = project_of(compose(**FILLED_IN))
    dealer, prometheus = project["services"]["dealer"], project["services"]["prometheus"]
    settings = host_path(prometheus, "/etc/prometheus/prometheus.yml")
    [job] = yaml.safe_load(settings.read_text())["scrape_configs"]
    [secret] = prometheus["secrets"]
    assert job["static_configs"] == [{"targets": [f"dealer:{dealer['ports'][0]['target']}"]}]
    assert job["authorization"]["credentials_file"] == secret["target"]
    assert secret["mode"] == "0444"
    key = FILLED_IN[project["secrets"][secret["source"]]["environment"]]
    assert dealer["environment"]["DEALER_API_KEYS"] == key


def test_a_written_out_folder_watches_a_proxy_on_the_host_or_builds_one(compose, tmp_path):
    folder = tmp_path / "written"
    grafana_command.run(Namespace(folder=folder, force=False))
    services = project_of(compose(folder / "compose.host.yaml", **FILLED_IN))["services"]
    assert {name: s["network_mode"] for name, s in services.items()} == {
        "prometheus": "host",
        "grafana": "host",
    }
    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    settings = host_path(services["prometheus"], flags["--config.file"])
    assert settings.is_relative_to(folder)
    [job] = yaml.safe_load(settings.read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": ["127.0.0.1:8080"]}]

    sources = "/etc/grafana/provisioning/datasources/prometheus.yaml"
    [source] = yaml.safe_load(host_path(services["grafana"], sources).read_text())["datasources"]
    [(name, address)] = (entry.split("=") for entry in services["grafana"]["extra_hosts"])
    assert source["url"].replace(name, address) == f"http://{flags['--web.listen-address']}"
    assert address == services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"

    whole = project_of(compose(folder / "compose.yaml", **FILLED_IN, SOURCE_DIR="/srv/source"))
    assert whole["services"]["dealer"]["build"]["context"] == "/srv/source"


def test_grafana_finds_its_dashboard(compose):
    grafana = project_of(compose(**FILLED_IN))["services"]["grafana"]
    provisioning = host_path(grafana, "/etc/grafana/provisioning/dashboards/llama-dealer.yaml")
    [provider] = yaml.safe_load(provisioning.read_text())["providers"]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert list(host_path(grafana, provider["options"]["path"]).iterdir()) == [
        host_path(grafana, home)
    ]


def test_the_users_own_build_and_cache_folder_are_mounted_if_named(compose):
    named = FILLED_IN | {"LLAMA_BUILD_DIR": "/srv/build", "CACHE_DIR": "/srv/cache"}
    for variables, kind in ((FILLED_IN, "volume"), (named, "bind")):
        volumes = mounts(project_of(compose(**variables))["services"]["dealer"])
        assert volumes["/opt/llama"]["type"] == volumes["/cache"]["type"] == kind
        assert [path for path in volumes if not volumes[path].get("read_only")] == ["/cache"]


def test_docker_waits_longer_than_the_proxy_drains(compose):
    dealer = project_of(compose(**FILLED_IN))["services"]["dealer"]
    minutes, _, _ = dealer["stop_grace_period"].partition("m")
    assert int(minutes) * 60 >= 2 * Timeouts().drain
