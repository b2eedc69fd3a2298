"""TRANSITION: import from proxy.catalog.metadata."""

from proxy.catalog.metadata import LoadReports

__all__ = ["LoadReports"]
