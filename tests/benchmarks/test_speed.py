import json
import time
import xml.etree.ElementTree as ET

import pytest

from benchmarks.speed import hardware, workload
from benchmarks.speed.measuring import requests_for
from sdk._util import timing
from sdk.backends.select import Request
from tests.helpers import embedx, sample


def test_a_run_is_saved_drawn_and_compared(no_gpu, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "STORED", 3)
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    options = "--batch", 1, "--seconds", 0, "--precision", "int8", "--out", saved, "--chart", chart
    table = embedx("bench", "dinov2-small", "--peers", *options).stdout
    run = json.loads(saved.read_text())
    ours, peer = "embedx, onnxruntime cpu int8", "transformers fp32 with OpenCV SIFT"
    rows = {(row["job"], row["contender"]): row for row in run["rows"]}
    assert list(rows)[:2] == [("find all", ours), ("track", ours)]
    assert list(rows)[2:] == [("search", ours), ("search", peer), ("index", ours), ("index", peer)]
    search = rows["search", ours]
    assert 0 < search["p50_ms"] <= search["p95_ms"] <= search["p99_ms"] and search["calls"] == 4
    assert search["top_1"] == rows["search", peer]["top_1"] == 100
    assert 0.99 < search["cosine"] < 1 and search["peak_mb"] > 50 and search["load_s"] > 0
    assert (
        set(search["stages_ms"]) >= {timing.GRAPHS, *timing.HOST_STAGES}
        and "onnxruntime" in run["machine"]
    )
    assert "outside graphs ms" in table and len(ET.parse(chart).findall("{*}rect")) == 1 + len(rows)

    search["p50_ms"] /= 2
    (tmp_path / "faster.json").write_text(json.dumps(run))
    lines = json.loads(
        embedx("bench", "--compare", saved, tmp_path / "faster.json", "--json").stdout
    )
    assert [line["speed-up"] for line in lines] == ["1.00"] * 2 + ["2.00"] + ["1.00"] * 3
    assert "not a run" in embedx("bench", "--compare", saved, chart, status=1).stderr


def test_top_1_counts_the_users_own_queries(no_gpu, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "STORED", 1)
    stored = {"cat": "chelsea.png", "cup": "coffee.png"}
    for folder, samples in (("photos", stored), ("queries", stored | {"cup": "chelsea.png"})):
        (tmp_path / folder).mkdir()
        for name, file in samples.items():
            sample(file, 320).save(tmp_path / folder / f"{name}.jpg")
    options = "--batch", 1, "--seconds", 0, "--precision", "int8", "--queries", tmp_path / "queries"
    assert "needs --photos" in embedx("bench", tiny, *options, status=2).stderr
    run = embedx("bench", tiny, *options, "--photos", tmp_path / "photos", "--json")
    assert [row["top_1"] for row in json.loads(run.stdout)["rows"] if row["job"] == "search"] == [
        50
    ]


def test_a_cpu_is_timed_in_int8_and_fp32_unless_another_is_named(no_gpu):
    assert [request.precision for request in requests_for(Request())] == ["int8", "fp32"]
    assert [request.precision for request in requests_for(Request(precision="fp16"))] == ["fp16"]


def test_a_stage_does_not_count_the_stages_inside_it(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 3, 4, 8, 10]).__next__)
    with timing.recording() as stages, timing.stage("decode"):
        for _ in range(2):
            with timing.stage("resize"):
                pass
    monkeypatch.undo()
    assert stages == {"decode": 4, "resize": 6}


@pytest.mark.parametrize(
    "rails, watts", [(["VDD_IN", "VDD_SOC"], 5), (["VDD_GPU_SOC", "VDD_CPU_CV"], 15), ([], None)]
)
def test_a_jetsons_power_is_its_input_or_else_its_rails(tmp_path, monkeypatch, rails, watts):
    (folder := tmp_path / "1-0040/hwmon/hwmon1").mkdir(parents=True)
    for number, rail in enumerate(rails, 1):
        (folder / f"in{number}_label").write_text(f"{rail}\n")
        (folder / f"in{number}_input").write_text("5000\n")
        (folder / f"curr{number}_input").write_text(f"{number}000\n")
    monkeypatch.setattr(hardware, "MONITORS", tmp_path)
    assert hardware.watts() == watts
