"""Installs a program from conda-forge, with no conda on the machine."""

import asyncio
from pathlib import Path

import rattler

from proxy.tools.demo.once import made_once


def install(spec: str, prefix: Path) -> None:
    """Does nothing if `prefix` is there already."""
    made_once(prefix, lambda staging: asyncio.run(_install(spec, staging, prefix)))


async def _install(spec: str, staging: Path, prefix: Path) -> None:
    # The downloads lie beside the staging folder and are removed with it.
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=staging.parent / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        staging,
        alternative_target_prefix=prefix,
        cache_dir=staging.parent / "packages",
        execute_link_scripts=False,
    )
