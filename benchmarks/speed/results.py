"""A run's figures: as JSON, as tables, as a chart, and beside another run's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import msgspec

from sdk._util.timing import GRAPHS, HOST_STAGES
from sdk.errors import InputError

FORMAT_VERSION = 1
Lines = list[list[str]]  # the header first


@dataclass(frozen=True)
class Row:
    model: str
    job: str
    batch: int
    contender: str
    calls: int
    p50_ms: float  # of a call, which takes `batch` items
    p95_ms: float
    p99_ms: float
    per_second: float  # items
    peak_mb: float | None = None  # resident, up to the end of this job
    load_s: float | None = None  # from starting the process to its first result
    cosine: float | None = None
    top_1: float | None = None  # percent of the queries
    watts: float | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)  # for one item

    @property
    def key(self) -> list[str]:
        return [self.model, self.job, str(self.batch), self.contender]


@dataclass(frozen=True)
class Run:
    machine: dict[str, str]
    rows: list[Row]
    format: int = FORMAT_VERSION

    @classmethod
    def load(cls, path: Path) -> Run:
        try:
            run = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=cls)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise InputError(f"{path} is not a run ({error}); pass what --out wrote") from error
        if run.format > FORMAT_VERSION:
            raise InputError(f"{path} is a run of format {run.format}; upgrade embedx")
        return run


_KEY = ["model", "job", "batch", "contender"]
_COLUMNS = {
    "calls": ("calls", 0),
    "p50 ms": ("p50_ms", 1),
    "p95 ms": ("p95_ms", 1),
    "p99 ms": ("p99_ms", 1),
    "per s": ("per_second", 2),
    "peak MB": ("peak_mb", 0),
    "load s": ("load_s", 1),
    "cosine": ("cosine", 4),
    "top-1": ("top_1", 1),
    "watts": ("watts", 1),
}


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def latency_table(run: Run) -> Lines:
    columns = {
        title: (name, digits)
        for title, (name, digits) in _COLUMNS.items()
        if any(getattr(row, name) is not None for row in run.rows)
    }
    return [[*_KEY, *columns]] + [
        row.key + [_number(getattr(row, name), digits) for name, digits in columns.values()]
        for row in run.rows
    ]


def stage_table(run: Run) -> Lines:
    """The time outside the graphs stays on the CPU, so it is the floor on any GPU."""
    rows = [row for row in run.rows if row.stages_ms and row.batch == 1]
    lines = [[*_KEY, "graphs ms", "outside graphs ms", *HOST_STAGES]]
    for row in rows:
        host = [row.stages_ms.get(name) for name in HOST_STAGES]
        times = [row.stages_ms.get(GRAPHS), sum(filter(None, host)), *host]
        lines.append(row.key + [_number(value, 1) for value in times])
    return lines


def comparison_table(before: Run, after: Run) -> Lines:
    first, second = ({tuple(row.key): row for row in run.rows} for run in (before, after))
    lines = [[*_KEY, "p50 ms before", "p50 ms after", "speed-up"]]
    for key in first | second:
        old, new = first.get(key), second.get(key)
        ratio = old.p50_ms / new.p50_ms if old and new else None
        medians = [_number(row.p50_ms if row else None, 1) for row in (old, new)]
        lines.append([*key, *medians, _number(ratio, 2)])
    return lines


def chart(run: Run) -> str:
    """SVG, which needs no plotting library on a device. Each job has its own scale."""
    groups = [list(rows) for _, rows in itertools.groupby(run.rows, lambda row: row.key[:3])]
    loader = jinja2.PackageLoader("benchmarks.speed", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("chart.svg").render(groups=groups, machine=run.machine)
