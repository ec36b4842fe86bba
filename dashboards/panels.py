"""Builders for the parts of a Grafana dashboard."""

from typing import Any

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_COLUMNS = 24
# It leads to a dashboard, because anonymous viewers may not use Explore.
TRACE_LINK = {
    "title": "Open the trace",
    "url": "/d/collbench-trace?var-trace_id=${__data.fields.trace_id}&${__url_time_range}",
}


def last(metric: str, *matchers: str) -> str:
    """A metric's latest value in the time range.

    This still finds a sweep that has exited, and counts once a run that was both scraped and pushed.
    """
    selector = f"collbench_{metric}{{{', '.join(matchers)}}}"
    return f"max without (job, instance) (last_over_time({selector}[$__range]))"


def joined(query: str, *labels: str) -> str:
    """Adds the label `series`, which names a curve."""
    names = ", ".join(f'"{label}"' for label in labels)
    series = f'label_join({query}, "series", " ", {names})'
    # Most cells lack this label, which would leave a space at the end.
    return f'label_replace({series}, "series", "$1", "series", "(.*) ")' if labels[-1] == "env" else series


def variable(name: str, query: str, description: str, *, many: bool = False, sort: int = 3) -> Json:
    """A drop-down list. By default it sorts numerically; 2 is backwards by name."""
    choice = {"multi": True, "includeAll": True, "allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return {
        "type": "query",
        "name": name,
        "description": description,
        "datasource": DATASOURCE,
        "query": query,
        "refresh": 2,
        "sort": sort,
        **(choice if many else {}),
    }


def text_variable(name: str, value: str, description: str) -> Json:
    current = {"text": value, "value": value}
    return {"type": "textbox", "name": name, "description": description, "query": value, "current": current}


def convert(field: str, kind: str) -> Json:
    return {"id": "convertFieldType", "options": {"conversions": [{"targetField": field, "destinationType": kind}]}}


def sort_by(field: str) -> Json:
    return {"id": "sortBy", "options": {"sort": [{"field": field}]}}


def grouping(row: str, column: str) -> Json:
    """One row for each value of a label, and one column for each value of another."""
    options = {"rowField": row, "columnField": column, "valueField": "Value", "emptyValue": "null"}
    return {"id": "groupingToMatrix", "options": options}


def pivot(row: str, column: str, row_kind: str = "number") -> list[Json]:
    """The same, with the rows in the order of their numbers or times."""
    corner = f"{row}\\{column}"
    return [grouping(row, column), convert(corner, row_kind), sort_by(corner)]


def override(field: str, properties: Json) -> Json:
    listed = [{"id": name, "value": value} for name, value in properties.items()]
    return {"matcher": {"id": "byName", "options": field}, "properties": listed}


def panel(kind: str, title: str, description: str, query: str, unit: str, width: int = 12) -> Json:
    target = {"refId": "A", "expr": query, "instant": True, "range": False, "format": "table"}
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": DATASOURCE,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 10},
        "targets": [target],
        "transformations": [],
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
        "options": {},
    }


def stat(title: str, description: str, query: str, unit: str) -> Json:
    result = panel("stat", title, description, query, unit, width=6)
    result["options"] = {"colorMode": "none", "graphMode": "none"}
    return result


def curves(
    title: str, description: str, query: str, unit: str, x: str = "bytes", by: str = "series", *, log_y: bool = False
) -> Json:
    """A curve for each value of the label `by`, over the numeric label `x`."""
    result = panel("trend", title, description, query, unit)
    corner = f"{x}\\{by}"
    y_scale = {"type": "log", "log": 10} if log_y else {"type": "linear"}
    x_axis = {"unit": "bytes" if x == "bytes" else "none", "custom.scaleDistribution": {"type": "log", "log": 2}}
    result["transformations"] = pivot(x, by)
    result["fieldConfig"]["defaults"]["custom"] = {
        "showPoints": "always",
        "spanNulls": True,
        "scaleDistribution": y_scale,
    }
    result["fieldConfig"]["overrides"] = [override(corner, {**x_axis, "displayName": x})]
    result["options"] = {"xField": corner, "tooltip": {"mode": "multi", "sort": "desc"}}
    return result


def over_time(title: str, description: str, query: str, unit: str) -> Json:
    """A point for each run, at its start, on a curve for each value of `series`."""
    result = panel("timeseries", title, description, query, unit)
    result["transformations"] = pivot("started", "series", "time")
    result["fieldConfig"]["defaults"]["custom"] = {"showPoints": "always", "spanNulls": True}
    return result


def bars(title: str, description: str, query: str, unit: str, by: str) -> Json:
    result = panel("barchart", title, description, query, unit)
    result["transformations"] = [{"id": "filterFieldsByName", "options": {"include": {"names": [by, "Value"]}}}]
    result["options"] = {"xField": by, "orientation": "horizontal", "legend": {"showLegend": False}}
    return result


def matrix(title: str, description: str, query: str, unit: str, column: str) -> Json:
    """A coloured table with a row for each rank."""
    result = panel("table", title, description, query, unit)
    in_order = [convert("peer", "number"), sort_by("peer")] if column == "peer" else []
    coloured = {"color": {"mode": "continuous-BlYlRd"}, "custom": {"cellOptions": {"type": "color-background"}}}
    result["transformations"] = in_order + pivot("rank", column)
    result["fieldConfig"]["defaults"] |= coloured
    # Rank numbers must not stretch the colour scale, so they go back to being text.
    result["transformations"].append(convert(f"rank\\{column}", "string"))
    plain = {"unit": "string", "custom.cellOptions": {"type": "auto"}}
    result["fieldConfig"]["overrides"] = [override(f"rank\\{column}", plain)]
    return result


def host_matrix(title: str, description: str, query: str, unit: str) -> Json:
    """A coloured table with a row for each host and a column for each peer, in which low values are red."""
    result = panel("table", title, description, query, unit, width=GRID_COLUMNS)
    result["gridPos"]["h"] = 16
    result["transformations"] = [sort_by("peer"), grouping("host", "peer"), sort_by("host\\peer")]
    cells = {"cellOptions": {"type": "color-background"}, "minWidth": 80}
    result["fieldConfig"]["defaults"] |= {"color": {"mode": "continuous-RdYlGr"}, "custom": cells, "min": 0}
    plain = {"unit": "string", "custom.cellOptions": {"type": "auto"}}
    result["fieldConfig"]["overrides"] = [override("host\\peer", plain)]
    return result


def table(title: str, description: str, query: str, columns: list[str], value: tuple[str, str] | None) -> Json:
    """The named labels, sorted by the first, and then the value under a (name, unit), or else all other labels."""
    result = panel("table", title, description, query, "none", width=GRID_COLUMNS)
    shown = [*columns, "Value"] if value else columns
    # Only a run that sweeps variables has the label `env`.
    include = {"names": [name for name in shown if name != "env"], **({"pattern": "/^env$/"} if "env" in shown else {})}
    kept = {"include": include} if value else {"exclude": {"names": ["Time", "Value"]}}
    result["transformations"] = [
        *([convert("bytes", "number")] if "bytes" in columns else []),
        sort_by(columns[0]),
        {"id": "filterFieldsByName", "options": kept},
        {"id": "organize", "options": {"indexByName": {name: index for index, name in enumerate(shown)}}},
    ]
    link = {
        "title": "Open the trace in its server's page",
        "url": "${trace_url:raw}${__value.raw}",
        "targetBlank": True,
    }
    styles: dict[str, Json] = {"bytes": {"unit": "bytes"}, "trace_id": {"unit": "string", "links": [link]}}
    if value:
        styles["Value"] = {"displayName": value[0], "unit": value[1]}
        if "trace_id" in columns:
            styles["Value"]["links"] = [TRACE_LINK]
    result["fieldConfig"]["overrides"] = [override(name, style) for name, style in styles.items() if name in shown]
    return result


def trace_view(title: str, description: str, trace_id: str) -> Json:
    """Jaeger's data source takes a query without a type for a trace's id."""
    return {
        "type": "traces",
        "title": title,
        "description": description,
        "datasource": {"type": "jaeger", "uid": "${datasource}"},
        "gridPos": {"w": GRID_COLUMNS, "h": 24},
        "targets": [{"refId": "A", "query": trace_id}],
    }


def dashboard(name: str, description: str, variables: list[Json], panels: list[Json], since: str = "24h") -> Json:
    """Lays the panels out from left to right, in rows."""
    x = y = row_height = 0
    for number, each in enumerate(panels, start=1):
        size = each["gridPos"]
        if x + size["w"] > GRID_COLUMNS:
            x, y, row_height = 0, y + row_height, 0
        each |= {"id": number, "gridPos": {**size, "x": x, "y": y}}
        x, row_height = x + size["w"], max(row_height, size["h"])
    source = {"type": "datasource", "name": "datasource", "query": panels[0]["datasource"]["type"]}
    return {
        "uid": f"collbench-{name}",
        "title": f"collbench: {name}",
        "description": description,
        "tags": ["collbench"],
        "schemaVersion": 42,
        "time": {"from": f"now-{since}", "to": "now"},
        "refresh": "30s",
        "templating": {"list": [source, *variables]},
        "panels": panels,
    }
