import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy.datasets import Dataset, Query, read_dataset, read_ground_truth
from benchmarks.accuracy.pairs import brand_pairs
from benchmarks.accuracy.retrieval import average_precision, evaluate
from sdk import AddReport, Hit, InputError
from tests.helpers import embedx, sample, shared, touch


class InOrder:
    """Ranks every query's gallery by file name, so that scores can be worked out by hand."""

    def add(self, images, metadata=None, *, progress=None):
        return AddReport()

    def search(self, image, k=10, *, where=None, box=None):
        (paths,) = where.values()
        return [Hit(p, 0, 0, Path(p).stem == "a", 0, None, {}, p, (1, 1)) for p in sorted(paths)]


def scores(folder, queries=()):
    return evaluate(InOrder(), read_dataset(folder, queries, ()))["all"]


@pytest.mark.parametrize(
    "ranking, answers, ignored, expected",
    [("axb", "ab", "", 19 / 24), ("xa", "a", "", 0.25), ("xa", "a", "x", 1), ("ax", "ab", "", 0.5)],
)
def test_average_precision_is_by_trapezoids(ranking, answers, ignored, expected):
    assert average_precision(ranking, answers, ignored) == pytest.approx(expected)


def test_the_revisited_protocol_ignores_junk_and_for_hard_the_easy_ones(tmp_path):
    touch(tmp_path, *(f"jpg/{name}.jpg" for name in "abcdq"))
    labels = {"junk": [0], "easy": [1], "hard": [3], "bbx": [0, 0, 9, 9]}
    nothing = labels | {"easy": [], "hard": []}
    truth = {"imlist": list("abcd"), "qimlist": ["q", "q"], "gnd": [labels, nothing]}
    (tmp_path / "gnd_rparis6k.pkl").write_bytes(pickle.dumps(truth))
    expected = {"queries": 2, "mAP medium": 100 * 19 / 24, "mAP hard": 25, "sure": 0}
    assert scores(tmp_path) == pytest.approx(expected)


def test_a_sure_first_hit_is_wrong_for_a_query_that_has_no_answer():
    class Sure(InOrder):
        def search(self, *args, **options):
            return [replace(hit, probability=0.95) for hit in super().search(*args, **options)]

    queries = [Query("q", frozenset("b"), ignored=frozenset("a")), Query("q", frozenset())]
    figures = evaluate(Sure(), Dataset("revisited", ["a", "b"], queries))["all"]
    assert (figures["sure"], figures["sure and right"]) == (100, 50)


def test_the_official_ground_truth_is_read():
    truth = read_ground_truth(shared("roxford/gnd_roxford5k.pkl"))
    assert (len(truth["imlist"]), len(truth["gnd"])) == (4993, 70)


def test_a_ground_truth_runs_no_code(tmp_path):
    (tmp_path / "gnd_x.pkl").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match=r"would call builtins\.print"):
        read_ground_truth(tmp_path / "gnd_x.pkl")


def test_a_holidays_query_is_left_out_of_its_own_ranking(tmp_path):
    touch(tmp_path, "100000.jpg", "100001.jpg", "100100.jpg", "100101.jpg")
    assert scores(tmp_path) == pytest.approx({"queries": 2, "top-1": 50, "mAP": 50 * (1 + 1 / 6)})


def test_a_ukbench_query_counts_itself(tmp_path):
    touch(tmp_path, *(f"ukbench{number:05}.jpg" for number in range(8)))
    assert scores(tmp_path) == {"queries": 8, "N-S score": 2}


def test_own_folders_also_score_the_verdict_with_the_answer_taken_away(tmp_path):
    touch(tmp_path, "all/a.jpg", "all/b.jpg", "asked/a.png", "asked/b.png", "asked/absent.png")
    found = scores(tmp_path / "all", [tmp_path / "asked"])
    assert (found["top-1"], found["right verified"]) == (50, 50)
    assert (found["another verified"], found["absent verified"]) == (50, 100)


def test_outlines_are_scored_against_the_true_homography(bundle, tmp_path):
    scene = tmp_path / "scene"
    scene.mkdir()
    sample("astronaut.png").save(scene / "img1.png")
    for number, shift in ((2, -30), (3, 0)):
        sample("astronaut.png").crop((30, 0, 256, 256)).save(scene / f"img{number}.png")
        np.savetxt(scene / f"H1to{number}p", [[1, 0, shift], [0, 1, 0], [0, 0, 1]])
    assert json.loads(embedx("eval", tmp_path, "--json").stdout)["all"] == {
        "pairs": 2,
        "within 3%": 1,
    }


@pytest.mark.parametrize("options", [[], ["--peer"]])
def test_eval_scores_a_users_folders(bundle, photos, tmp_path, options):
    sample("motorcycle_right.png").save(tmp_path / "motorcycle_left.jpg")
    table = json.loads(embedx("eval", photos, "--queries", tmp_path, "--json", *options).stdout)
    assert table["all"]["top-1"] == 100


def test_a_frame_is_right_within_a_few_of_its_own(tmp_path):
    touch(tmp_path, *(f"{walk}/{name}.jpg" for walk in ("day", "night") for name in "abcd"))
    table = evaluate(InOrder(), read_dataset(tmp_path / "day", [tmp_path / "night"], (), within=1))
    assert [table[row]["top-1"] for row in ("all", "first half", "second half")] == [50, 100, 0]
    assert table["all"]["first right and verified"] == table["all"]["other first verified"] == 50


def test_a_brands_products_are_paired_with_each_other_and_with_their_own_photos(tmp_path):
    touch(tmp_path, "all/Acme-milk/1.jpg", "all/Acme cream/1.jpg", "all/Zed-milk/1.jpg")
    touch(tmp_path, "asked/Zed-milk/9.jpg")
    pairs = brand_pairs(tmp_path / "all", [tmp_path / "asked"])
    named = [(Path(p.first).parent.name, Path(p.second).parent.name, p.same) for p in pairs]
    assert named == [("Zed-milk", "Zed-milk", True), ("Acme cream", "Acme-milk", False)]
