"""llama-dealer grafana: writes out the dashboard, the alerts and the compose files."""

import argparse
import shlex
from pathlib import Path

from proxy.errors import DealerError
from proxy.text import counted, some_of

_PACKAGE = Path(__file__).parents[1]
# Listed one by one, since a checkout's folder may also hold its user's .env and configuration.
_PATTERNS = (
    ".env.example",
    "*.yaml",
    "dashboards/*.json",
    "gpu/*.yaml",
    "prometheus/*.yml",
    "provisioning/*/*.yaml",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="created if it is not there")
    parser.add_argument("--force", action="store_true", help="replace files that differ")


def run(args: argparse.Namespace) -> int:
    # A wheel has the folder inside the package, and a checkout has it beside the package.
    source = (
        _PACKAGE / "grafana" if (_PACKAGE / "grafana").is_dir() else _PACKAGE.parent / "grafana"
    )
    files = {
        args.folder / path.relative_to(source): path.read_bytes()
        for pattern in _PATTERNS
        for path in sorted(source.glob(pattern))
    }
    if not files:
        raise DealerError("this installation has no Grafana files; install llama-dealer again")
    try:
        differing = [str(p) for p, data in files.items() if p.exists() and p.read_bytes() != data]
        if differing and not args.force:
            raise DealerError(f"this would change {some_of(differing)}; add --force to allow that")
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    except OSError as error:
        raise DealerError(
            f"cannot write {error.filename or args.folder}: {error.strerror}"
        ) from None
    print(f"""Wrote {counted(len(files), "file")}. To start Prometheus and Grafana beside the proxy:

  cd {shlex.quote(str(args.folder))}
  cp -n .env.example .env    # then fill in the key and the password
  docker compose --file compose.host.yaml up --detach

For a Grafana of your own, import dashboards/llama-dealer.json.""")
    return 0
