import json

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, embedx, python, sample
from tests.sdk.retrieval.test_finding import frame_of, moving


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "clip.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (640, 480))
    for number in range(12):
        writer.write(frame_of(moving(number)[: 1 + (number < 8)])[..., ::-1].copy())
    writer.release()
    return path


def test_a_picture_gets_its_hits_and_outlines(catalogue, tmp_path):
    picture, out = tmp_path / "shelf.png", tmp_path / "out.png"
    Image.fromarray(frame_of(moving(0))).save(picture)
    hits = json.loads(embedx("find", catalogue, picture, "--json", "--out", out).stdout)
    assert sorted(round(hit["box"][0], -1) for hit in hits) == [20, 380]
    changed = (np.asarray(Image.open(out)) != np.asarray(Image.open(picture))).any(axis=2)
    assert changed[100, 18:23].any() and not changed[400:, :300].any()
    assert embedx("find", catalogue, picture).stdout.count("motorcycle_left.png") == 4
    assert "no stored object" in embedx("find", catalogue, picture, "--where", "shelf=0").stderr
    assert "'sku'" in embedx("find", catalogue, picture, "--label", "sku").stderr
    other = embedx("find", catalogue, picture, "--model", "omniglot", status=1).stderr
    assert "was filled by tiny" in other and "export" not in other
    assert "overwrite" in embedx("find", catalogue, picture, "--out", picture, status=2).stderr


def test_a_video_is_followed_and_drawn(catalogue, video, tmp_path):
    told = embedx("find", catalogue, video, "--out", tmp_path / "out.mp4").stdout.splitlines()
    assert [line.split()[1:5:3] for line in told] == [["0:", "begins"]] * 2 + [["8:", "ends"]]
    assert cv2.VideoCapture(str(tmp_path / "out.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 12
    lines = embedx("find", catalogue, video, "--json").stdout.splitlines()
    assert [len(json.loads(line)["hits"]) for line in lines] == [2] * 8 + [1] * 4


@pytest.mark.parametrize("share", [0, 0.01, 0.5])
def test_a_damaged_video_is_an_error_and_leaves_no_output(catalogue, video, tmp_path, share):
    data = video.read_bytes()
    (tmp_path / "cut.avi").write_bytes(data[: int(share * len(data))])
    result = embedx("find", catalogue, tmp_path / "cut.avi", "--out", tmp_path / "o.mp4", status=1)
    assert "cut.avi is damaged" in result.stderr and len(list(tmp_path.iterdir())) == 1


def test_the_camera_example_names_each_object_once(catalogue, video):
    printed = python(ROOT / "examples/camera.py", catalogue, video).stdout
    assert printed.count("motorcycle_left.png") == 2 and "track 2" in printed


def test_eval_scores_boxes(tiny, tmp_path):
    (tmp_path / "database").mkdir()
    sample("motorcycle_left.png", 400).save(tmp_path / "database/bike.png")
    Image.fromarray(frame_of(moving(0))).save(tmp_path / "a1.png")
    boxes = [20, 30, 260, 192], [20, 300, 260, 460], [0, 0, 9, 9]
    objects = [{"label": "bike", "box": box, "difficult": box[2] == 9} for box in boxes]
    (tmp_path / "ground_truth.json").write_text(json.dumps({"a1.png": {"objects": objects}}))
    table = json.loads(embedx("eval", tmp_path, "--model", tiny, "--json").stdout)
    assert table["all"] == table["a"] == {"frames": 1, "objects": 2, "recall": 50, "precision": 50}
