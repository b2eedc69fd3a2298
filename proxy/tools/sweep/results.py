"""The names that bench.py imports."""

from proxy.tools.sweep.ranking import Run, Sample

Launch = Run
__all__ = ["Launch", "Sample"]
