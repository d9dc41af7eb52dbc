from pathlib import Path

import pytest

from sdk import InputError
from tests.helpers import touch
from training.data.photos import read_classes


def stems(classes):
    return {name: [Path(path).stem for path in paths] for name, paths in classes.items()}


def test_a_folder_per_class(tmp_path):
    touch(tmp_path, "mug/a.jpg", "mug/more/b.PNG", "lamp/c.jpg", "lamp/._c.jpg")
    assert stems(read_classes(tmp_path)) == {"mug": ["a", "b"], "lamp": ["c"]}
    touch(tmp_path, "stray.jpg")
    with pytest.raises(InputError, match=r"stray\.jpg is in no class folder"):
        read_classes(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "id,url,landmark_id\naa,http://x,7\nbb,,7\ncc,,9\n",
        "landmark_id,images\n7,aa bb\n9,cc\n",
        '\ufeffID; Landmark_ID\r\n"aa";7\r\n;\r\nbb ;7\r\ncc;9',
    ],
    ids=["train", "train_clean", "from a spreadsheet"],
)
def test_google_landmarks_tables(tmp_path, text):
    touch(tmp_path, "train/a/aa.jpg", "train/b/bb.jpg", "train/c/cc.jpg")
    (tmp_path / "train.csv").write_bytes(text.encode())
    assert stems(read_classes(tmp_path / "train.csv")) == {"7": ["aa", "bb"], "9": ["cc"]}


@pytest.mark.parametrize(
    "text, cause",
    [
        ("id,class\naa,7", "landmark_id"),
        ("id,landmark_id\nzz,7", "'zz'"),
        ("id,landmark_id\naa,", "line 2.*no landmark_id"),
    ],
)
def test_a_table_that_does_not_fit_names_the_cause(tmp_path, text, cause):
    touch(tmp_path, "aa.jpg")
    (tmp_path / "train.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_classes(tmp_path / "train.csv")
