import json
import shutil

import openpyxl
import pytest

from embedx.output.terminal import printable
from sdk import InputError
from tests.helpers import embedx, touch
from training.data.catalogue import read_catalogue

CAFE = {"name": "Café £2", "price": 1234.5, "code": "00123"}


def read(folder, data, name="stock.csv"):
    touch(folder, "photos/a.jpg", "photos/b.jpg")
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_catalogue(folder / name, folder / "photos").values())


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize(
    "data",
    [
        "image,name,price,code\na.jpg,Café £2,1234.50,00123\n",
        'image,name,price,code\r\na.jpg,Café £2,"1,234.50",00123\r\n'.encode("cp1252"),
        "image;name;price;code\r\na.jpg;Café £2;1.234,50 €;00123\r\n".encode("cp1252"),
        "image\tname\tprice\tcode\r\na.jpg\tCafé £2\t1234,5\t00123\r\n".encode("utf-16"),
        "sep=;\nimage_path;name;price;code;\nC:\\Users\\me\\photos\\a.jpg;Café £2;1 234,5;00123;",
    ],
    ids=["clean", "Excel", "Excel in Germany", "Unicode text", "typed"],
)
def test_a_spreadsheet_as_people_save_it_gives_what_a_clean_one_does(tmp_path, data):
    assert read(tmp_path, data) == [CAFE]


def test_a_workbook_gives_what_a_clean_file_does(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Stock"], [], ["Image", *CAFE, "kg"], ["a.jpg", *CAFE.values(), 1.234]):
        sheet.append(row)
    book.save(tmp_path / "made.xlsx")
    assert read(tmp_path, (tmp_path / "made.xlsx").read_bytes(), "s.xlsx") == [CAFE | {"kg": 1.234}]
    with pytest.raises(InputError, match="not a workbook"):
        read(tmp_path, b"image\na.jpg", "s.xlsx")


@pytest.mark.parametrize(
    "data, expected",
    [
        ("image,Price $,Price €\na.jpg,1,2", [{"Price $": 1, "Price €": 2}]),
        ("#,image,name,\n1,a.jpg,x,", [{"#": 1, "name": "x"}]),
        ("image;Length, width\na.jpg;1,2,3", [{"Length, width": "1,2,3"}]),
        ('image,"Price\n(EUR)"\na.jpg,12', [{"Price (EUR)": 12}]),
        ("image,sku\na.jpg,456\nb.jpg,007", [{"sku": "456"}, {"sku": "007"}]),
        ("image,p\na.jpg,-3\nb.jpg,n/a", [{"p": -3}, {"p": "n/a"}]),
        ("image;p\na.jpg;1.234\nb.jpg;2,5", [{"p": 1234}, {"p": 2.5}]),
        ("image,p\na.jpg,1.234\nb.jpg,0.5", [{"p": 1.234}, {"p": 0.5}]),
        (
            "image,p,q\na.jpg,1234567890123456789,+4670",
            [{"p": "1234567890123456789", "q": "+4670"}],
        ),
    ],
)
def test_headings_numbers_and_codes(tmp_path, data, expected):
    assert read(tmp_path, data) == expected


def test_what_is_ambiguous_or_left_out_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'1,234' in the column 'p' may be 1234 or 1\.234"):
        read(tmp_path, 'image,p\na.jpg,"1,234"')
    with pytest.warns(UserWarning, match="line 3: rows with no image"):
        assert read(tmp_path, "image,name\na.jpg,x\n,y\n") == [{"name": "x"}]
    with pytest.warns(UserWarning, match="column 2 has no heading"):
        assert read(tmp_path, "image,,name\na.jpg,lost,x\n") == [{"name": "x"}]


def test_a_store_is_listed_edited_moved_and_thinned(catalogue, photos, tmp_path):
    store, cup = shutil.copy(catalogue, tmp_path), photos / "coffee.png"

    def listed(*conditions):
        options = [part for condition in conditions for part in ("--where", condition)]
        return json.loads(embedx("store", "list", store, "--json", *options).stdout)

    embedx("store", "update", store, cup, "price=2.5", "code=007", "--remove", "name")
    embedx("store", "update", store, photos / "camera.png", "price=4")
    assert [item["metadata"] for item in listed("price<=3")] == [
        {"shelf": 0, "price": 2.5, "code": "007"}
    ]
    assert len(listed("price > 2", "price!=2.5")) == 1 and listed("price>9") == []
    assert "007" in embedx("store", "list", store).stdout
    grouped = json.loads(embedx("search", store, cup, "--group-by", "shelf", "--json").stdout)
    assert [hit["metadata"]["shelf"] for hit in grouped] == [0, 1]
    assert "coffee" not in embedx("search", store, "--similar", cup).stdout
    assert embedx("store", "move", store, photos, "/device").stdout == "5 moved\n"
    assert embedx("store", "remove", store, "--where", "shelf=1").stdout == "2 removed\n"
    assert embedx("store", "remove", store, "/device/coffee.png").stdout == "1 removed\n"
    embedx("store", "remove", store, status=2)
    embedx("store", "list", store, "--where", "price=<3", status=2)
    assert embedx("store", "list", store, "--count").stdout == "2\n"


def test_ordinary_text_is_printed_as_it_is_and_controls_are_not():
    for text in ("10.00\u202fAM", "赤\u3000マグ", "می\u200cخواهم", "12\xa0€"):  # noqa: RUF001
        assert printable(text) == text
    assert printable("\x1b[2J\n\u202e\udce9") == r"\x1b[2J\n\u202e\udce9"
