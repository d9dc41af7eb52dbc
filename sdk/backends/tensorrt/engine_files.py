"""TensorRT engines in a bundle: each a plain plan, with a record of what it was built for."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sdk._util.files import sha256, write_atomically
from sdk.backends.driver import Gpu
from sdk.backends.tensorrt.library import version_of
from sdk.bundle.layout import (
    ENGINE_RECORD_SUFFIX,
    ENGINES_FOLDER,
    LEAN_PLAN_SUFFIX,
    engine_file,
    graph_file,
    precision_of,
)
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EngineKey:
    """All that an engine depends on. If any of it differs, the engine is stale."""

    graph: str
    variant: str
    graph_sha256: str
    max_batch: int
    tensorrt: str
    gpu: str

    @classmethod
    def here(cls, bundle: Bundle, graph: str, variant: str, trt: Any, gpu: Gpu) -> EngineKey:
        return cls(
            graph=graph,
            variant=variant,
            graph_sha256=bundle.manifest.files.get(graph_file(graph, variant), ""),
            max_batch=bundle.manifest.graphs[graph].max_batch,
            tensorrt=version_of(trt),
            gpu=f"{gpu.name} (SM {gpu.capability}) with {gpu.multiprocessors} multiprocessors",
        )

    @property
    def file_name(self) -> str:
        digest = sha256(json.dumps(asdict(self)).encode())[:16]
        return engine_file(self.graph, precision_of(self.variant), digest)


@dataclass(frozen=True)
class EngineFile:
    path: Path
    key: EngineKey | None  # None if the record is missing or damaged
    plan_sha256: str = ""
    milliseconds: float = 0.0  # per item, as measured after the build
    lean_sha256: str = ""  # of the lean (embedding-only) plan, if there is one
    batch_profile: int = 0  # the optimisation profile that takes more than one item

    @property
    def lean_path(self) -> Path:
        return self.path.with_suffix(LEAN_PLAN_SUFFIX)

    @property
    def precision(self) -> str:
        return self.path.name.split(".")[1]

    def fault(self, bundle: Bundle, trt: Any, gpu: Gpu) -> str | None:
        """Why this engine must not be loaded here, if there is a reason."""
        if self.key is None:
            return f"the record of {self.path.name} is missing or damaged"
        here = EngineKey.here(bundle, self.key.graph, self.key.variant, trt, gpu)
        # The first release's keys end before the count of multiprocessors.
        if self.key.tensorrt != here.tensorrt or not here.gpu.startswith(self.key.gpu):
            return (
                f"{self.path.name} is stale: built by {self.key.tensorrt} for {self.key.gpu}, "
                f"and this is {here.tensorrt} on {here.gpu}"
            )
        if self.key.graph_sha256 != here.graph_sha256 or self.key.max_batch > here.max_batch:
            return f"{self.path.name} is stale: its graph has changed"
        return None

    def read(self, *, lean: bool = False) -> bytes:
        path = self.lean_path if lean else self.path
        with contextlib.suppress(OSError):
            plan = path.read_bytes()
            if sha256(plan) == (self.lean_sha256 if lean else self.plan_sha256):
                return plan
        raise BackendError(f"{path.name} is damaged")


def engine_files(bundle: Bundle, graph: str) -> list[EngineFile]:
    """The graph's engines, including those built for other machines, fastest first."""
    engines = []
    for path in sorted((bundle.path / ENGINES_FOLDER).glob(engine_file(graph, "*", "*"))):
        try:
            record = json.loads(path.with_suffix(ENGINE_RECORD_SUFFIX).read_bytes())
            engine = EngineFile(
                path,
                EngineKey(**record["key"]),
                record["sha256"],
                float(record["milliseconds"]),
                record.get("lean_sha256", ""),
                int(record.get("batch_profile", 0)),
            )
            engines.append(engine)
        except (OSError, ValueError, KeyError, TypeError):
            engines.append(EngineFile(path, None))
    return sorted(engines, key=lambda engine: engine.milliseconds)


def save_engine(
    bundle: Bundle,
    key: EngineKey,
    plan: bytes,
    milliseconds: float,
    *,
    lean_plan: bytes | None = None,
    batch_profile: int = 0,
) -> Path:
    path = bundle.path / ENGINES_FOLDER / key.file_name
    record = {
        "format": FORMAT_VERSION,
        "key": asdict(key),
        "sha256": sha256(plan),
        "milliseconds": milliseconds,
        "lean_sha256": sha256(lean_plan) if lean_plan else "",
        "batch_profile": batch_profile,
    }
    # Write the record first: a record without a plan is ignored, but a plan without a record would
    # count as damaged.
    write_atomically(path.with_suffix(ENGINE_RECORD_SUFFIX), json.dumps(record, indent=1).encode())
    if lean_plan:
        write_atomically(path.with_suffix(LEAN_PLAN_SUFFIX), lean_plan)
    write_atomically(path, plan)
    # The first release's engine for this GPU, whose key ends sooner, is superseded.
    earlier = path.with_name(replace(key, gpu=key.gpu[: key.gpu.rfind(")") + 1]).file_name)
    if earlier != path:
        earlier.unlink(missing_ok=True)
        earlier.with_suffix(ENGINE_RECORD_SUFFIX).unlink(missing_ok=True)
    return path
