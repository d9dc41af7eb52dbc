"""Writes the shipped models' templates from the PyTorch code: `python -m export.write_templates`.

Run it after any change to a shipped network. A test fails until then. Name revisions, such as
photos-r2, to rewrite only those.
"""

from __future__ import annotations

import io
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from onnx import numpy_helper

from engines import GRAPHS, REVISIONS
from export.bindings import find_binding
from export.draft import npz
from export.from_torch import new_bundle
from export.sources import Source
from export.templates import (
    CONSTANTS,
    CONTENTS,
    GraphContents,
    find_template,
    published_tensors,
    template_path,
)
from export.variants import Variants
from sdk._util.arrays import Arrays
from sdk._util.files import sha256, write_atomically
from sdk.bundle.layout import MANIFEST, TABLE_FILE, TOKENIZER_FILE, graph_file, reference_file

_MIN_BOUND = 256  # values; a smaller constant stays in its graph


def write_template(
    source: Source, folder: Path, int8: tuple[str, ...] = ("int8", "int8-cpu")
) -> None:
    """`int8` names the variants whose decisions are searched for, which is most of the time."""
    kept: Arrays = dict(np.load(folder / CONSTANTS)) if (folder / CONSTANTS).exists() else {}

    def keep(array: np.ndarray) -> str:
        key = sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())[:16]
        kept[key] = array
        return key

    (draft, graphs), tensors = new_bundle(source), published_tensors(source)
    side_files = [n for n in draft.manifest.files if not n.endswith(reference_file(""))]
    files = {n: draft.read(n) for n in side_files if n not in (TABLE_FILE, TOKENIZER_FILE)}
    specs = {name: replace(spec, variants={}) for name, spec in draft.manifest.graphs.items()}
    listed = {name: draft.manifest.files[name] for name in files}
    files[MANIFEST] = replace(draft.manifest, graphs=specs, files=listed).to_json()
    contents = {}
    for graph, model in graphs:
        variants = Variants(draft, graph, None, print)
        variants.validate_and_add("fp32", model)
        contents[graph] = each = GraphContents({}, {}, {v: variants.decide_int8(v) for v in int8})
        for tensor in model.graph.initializer:
            if (constant := numpy_helper.to_array(tensor)).size >= _MIN_BOUND:
                is_float = constant.dtype == np.float32
                if is_float and (binding := find_binding(constant, tensors, keep)):
                    each.bindings[tensor.name] = binding
                else:
                    each.kept[tensor.name] = keep(constant)
                tensor.ClearField("raw_data")
        files[graph_file(graph, "fp32")] = model.SerializeToString()
        (embedding, vectors), *others = draft.reference(graph)[1].items()
        # Keypoints' positions stay exact, since the gate pairs features by them.
        first = {n: x[:1] if n == "positions" else x[:1].astype(np.float16) for n, x in others}
        files[reference_file(graph)] = npz({embedding: vectors, **first})
    files[CONTENTS] = msgspec.json.encode(contents)

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():  # with no date, so that an unchanged one is the same
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    write_atomically(template_path(source, folder), file.getvalue())
    write_atomically(folder / CONSTANTS, npz(kept))


def drop_unused_constants(folder: Path) -> None:
    used = set()
    for template in filter(None, (find_template(Source.shipped(n), folder) for n in REVISIONS)):
        for contents in template.contents.values():
            used |= set(contents.kept.values())
            used |= {run.factors or "" for each in contents.bindings.values() for run in each.runs}
    kept = dict(np.load(folder / CONSTANTS))
    write_atomically(folder / CONSTANTS, npz({key: kept[key] for key in sorted(used & set(kept))}))


if __name__ == "__main__":
    for revision in sys.argv[1:] or REVISIONS:
        write_template(Source.shipped(revision), GRAPHS)
    drop_unused_constants(GRAPHS)
