"""Grafana's JSON for each kind of panel, and their layout. Queries are given by their legend."""

import itertools
from typing import Any

Json = dict[str, Any]

_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS, _HEIGHT = 24, 8

COLOURS = [
    f"{shade}{hue}"
    for shade in ("", "dark-")
    for hue in ("blue", "green", "orange", "purple", "yellow", "red")
]


def lines(
    title: str,
    description: str,
    unit: str,
    queries: dict[str, str],
    width: int | None = None,
    right_axis: tuple[str, str] | None = None,
) -> Json:
    """A line for each series. `right_axis` is the letter of one query, and a unit for it."""
    panel = _panel("timeseries", title, description, unit, queries, width)
    # One user's replies are far apart, and a lone value makes no line.
    panel["fieldConfig"]["defaults"]["custom"] = {"showPoints": "always", "pointSize": 3}
    panel["options"] = {
        "legend": _legend(is_shown=True),
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    if right_axis:
        letter, its_unit = right_axis
        properties = {"unit": its_unit, "custom.axisPlacement": "right"}
        override = {
            "matcher": {"id": "byFrameRefID", "options": letter},
            "properties": [{"id": key, "value": value} for key, value in properties.items()],
        }
        panel["fieldConfig"]["overrides"].append(override)
    return panel


def stacks(title: str, description: str, queries: dict[str, str], unit: str = "none") -> Json:
    """Stacked bars. Each bar spans several scrapes, or `increase` would have nothing to see."""
    panel = lines(title, description, unit, queries)
    style = {"drawStyle": "bars", "fillOpacity": 80, "stacking": {"mode": "normal", "group": "A"}}
    panel["fieldConfig"]["defaults"] |= {"custom": style, "decimals": 0 if unit == "none" else 1}
    return panel | {"interval": "1m"}


def bars(title: str, description: str, unit: str, queries: dict[str, str]) -> Json:
    """One bar for each series, with its value at the end of the time range."""
    panel = _panel("bargauge", title, description, unit, queries)
    for target in panel["targets"]:
        target |= {"instant": True, "range": False}
    # Without a displayName, Grafana hides the name of a lone series.
    panel["fieldConfig"]["defaults"]["displayName"] = "${__field.displayName}"
    panel["options"] = {
        "orientation": "horizontal",
        "displayMode": "basic",
        "reduceOptions": {"calcs": ["lastNotNull"]},
    }
    return panel


def timeline(title: str, description: str, query: str, band: str, width: int | None = None) -> Json:
    """A band for each value of the label `band`, which shows the text of the label `state`.

    Grafana cannot colour texts that it does not know in advance. So a state may begin with an
    index into COLOURS, as in "3:qwen", which a value mapping turns into the colour and removes.
    """
    panel = _panel("state-timeline", title, description, "string", {"": query}, width)
    panel["targets"][0]["format"] = "table"
    matrix = {
        "rowField": "Time",
        "columnField": band,
        "valueField": "state",
        "emptyValue": "null",
    }
    time = {"targetField": f"Time\\{band}", "destinationType": "time"}
    panel["transformations"] = [
        {"id": "sortBy", "options": {"sort": [{"field": band}]}},
        {"id": "groupingToMatrix", "options": matrix},
        {"id": "convertFieldType", "options": {"conversions": [time]}},
        {"id": "sortBy", "options": {"sort": [{"field": time["targetField"]}]}},
    ]
    free = {"type": "value", "options": {"(free)": {"text": " ", "color": "transparent"}}}
    coloured = [
        {
            "type": "regex",
            "options": {"pattern": f"^{index}:(.*)$", "result": {"text": "$1", "color": colour}},
        }
        for index, colour in enumerate(COLOURS)
    ]
    panel["fieldConfig"]["defaults"] |= {
        "color": {"mode": "fixed", "fixedColor": "gray"},
        "custom": {"fillOpacity": 60, "lineWidth": 1},
        "mappings": [free, *coloured],
    }
    panel["options"] = {"mergeValues": True, "showValue": "auto", "legend": _legend(is_shown=False)}
    return panel


def annotation(name: str, query: str, title: str, text: str) -> Json:
    """A mark on every graph at each moment at which the query has a value."""
    return {
        "name": name,
        "datasource": _DATASOURCE,
        "enable": True,
        "iconColor": "purple",
        "expr": query,
        "step": "1m",  # the least; $__interval grows with the time range
        "titleFormat": title,
        "textFormat": text,
    }


def dashboard(rows: dict[str, list[Json]], annotations: list[Json]) -> Json:
    """Lay the rows out. Panels without a width share their row evenly."""
    panels: list[Json] = []
    for y, (title, row) in zip(itertools.count(0, _HEIGHT + 1), rows.items()):
        place = {"x": 0, "y": y, "w": _COLUMNS, "h": 1}
        panels.append({"type": "row", "title": title, "collapsed": False, "gridPos": place})
        x = 0
        for panel in row:
            width = panel["gridPos"]["w"] or _COLUMNS // len(row)
            panels.append(panel | {"gridPos": {"x": x, "y": y + 1, "w": width, "h": _HEIGHT}})
            x += width
    datasource = {"type": "datasource", "name": "datasource", "query": "prometheus"}
    model = {
        "type": "query",
        "name": "model",
        "datasource": _DATASOURCE,
        "query": "label_values(dealer_queued_requests, model)",
        "refresh": 2,  # when the time range changes
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return {
        "uid": "llama-dealer",
        "title": "llama-dealer",
        "schemaVersion": 41,
        "graphTooltip": 1,  # one crosshair for all panels
        "refresh": "10s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": [datasource, model]},
        "annotations": {"list": annotations},
        "panels": [{"id": number} | panel for number, panel in enumerate(panels, 1)],
    }


def _legend(is_shown: bool) -> Json:
    return {"showLegend": is_shown, "displayMode": "list", "placement": "bottom"}


def _panel(
    kind: str,
    title: str,
    description: str,
    unit: str,
    queries: dict[str, str],
    width: int | None = None,
) -> Json:
    defaults = {"unit": unit, "min": 0, "color": {"mode": "palette-classic"}}
    return {
        "type": kind,
        "title": title,
        "description": description,
        "gridPos": {"w": width},
        "datasource": _DATASOURCE,
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend, "range": True}
            for index, (legend, query) in enumerate(queries.items())
        ],
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }
