"""TRANSITION: use proxy.catalog.metadata."""

import asyncio
from collections.abc import Sequence

from proxy.catalog.metadata import LoadReports, Metadata, MetadataCache, offered_names
from proxy.catalog.models import Catalog

__all__ = ["Listing", "offered_names"]


class Listing:
    def __init__(self, reports: LoadReports) -> None:
        self._reports = reports

    def metadata(self, catalog: Catalog, names: Sequence[str]) -> dict[str, Metadata]:
        return asyncio.run(MetadataCache(self._reports).metadata(catalog, names))
