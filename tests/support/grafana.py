"""Reads the dashboard that ships in grafana/."""

import json
from pathlib import Path

GRAFANA = Path(__file__).parents[2] / "grafana"
DASHBOARD = json.loads((GRAFANA / "dashboards/llama-dealer.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
[CHANGES] = DASHBOARD["annotations"]["list"]
