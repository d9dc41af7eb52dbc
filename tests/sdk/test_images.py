import io
import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdk import ImageError, InputError
from sdk._util.files import image_files
from sdk.preprocess.decoding import MAX_PIXELS
from sdk.preprocess.images import load_photo
from tests.helpers import python, sample, shared


def pixels(source, **options):
    return np.asarray(load_photo(source, **options).pixels).astype(int)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def difference(first, second):
    return np.abs(pixels(first, max_side=128) - pixels(second, max_side=128)).mean()


def test_every_ordinary_form_is_found_and_shows_a_picture():
    paths = list(image_files(shared("image-forms")))
    assert len(paths) == 69
    for path in paths:
        photo = load_photo(path, max_side=256)
        assert photo.pixels.mode == "RGB"
        assert min(photo.pixels.size) <= 2 or np.ptp(np.asarray(photo.pixels)) > 60, path


@pytest.mark.parametrize("number", range(9))
def test_real_exif_turns_come_upright(number):
    folder = shared("image-forms/exif-orientation")
    assert difference(folder / f"Landscape_{number}.jpg", folder / "Landscape_1.jpg") < 4


def test_one_picture_is_the_same_in_every_format():
    folder = shared("image-forms/pillow")
    forms = sorted(folder.glob("hopper.*"))
    assert len(forms) == 7
    assert all(difference(path, folder / "hopper.png") < 8 for path in forms)
    assert difference(folder / "16bit.cropped.tif", folder / "16bit.MM.cropped.tif") == 0


def test_heic_is_turned_once_and_the_first_frame_of_many_is_taken():
    folder = shared("image-forms")
    assert load_photo(folder / "pillow-heif/arrow.heic", max_side=64).box == (0, 0, 3024, 4032)
    with Image.open(folder / "pillow/sugarshack.mpo") as first:
        assert difference((folder / "pillow/sugarshack.mpo").read_bytes(), first.copy()) < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    "orientation, undo",
    [(3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_box_is_in_the_upright_frame(kind, orientation, undo):
    upright, exif = sample("coffee.png"), Image.Exif()
    exif[0x0112] = orientation
    data = encoded(upright.transpose(Image.Transpose[undo]), kind, exif=exif)
    box = (150, 20, 250, 120)
    for source in (data, Image.open(io.BytesIO(data))):
        assert load_photo(source).box == (0, 0, *upright.size)
        assert np.abs(pixels(source, box=box) - pixels(upright.crop(box))).mean() < 7


def test_paths_bytes_pil_images_and_arrays_agree_on_rgb(tmp_path):
    red = Image.new("RGB", (9, 5), (250, 10, 30))
    red.save(tmp_path / "é 猫.JPG", "PNG")
    for source in (tmp_path / "é 猫.JPG", encoded(red), red, np.asarray(red)):
        assert pixels(source).tolist() == [[[250, 10, 30]] * 9] * 5


@pytest.mark.parametrize("peak, expected", [(65535, 255), (4095, 255), (694, 173), (200, 200)])
def test_deep_grey_is_scaled_by_the_bits_that_it_fills(peak, expected):
    image = Image.fromarray(np.array([[0, peak]], np.uint16))
    assert pixels(encoded(image))[0, :, 0].tolist() == [0, expected]


def test_invisible_pixels_do_not_matter():
    rgba = np.asarray(sample("chelsea.png").convert("RGBA")).copy()
    rgba[:50, :, 3] = 0
    other = rgba.copy()
    other[:50, :, :3] = 7
    first, second = (pixels(encoded(Image.fromarray(x)), max_side=64) for x in (rgba, other))
    assert (first == second).all() and (first[0] == 255).all()
    keyed = encoded(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3))
    assert (pixels(keyed) == 255).all()


def test_cmyk_and_palettes_are_converted_before_they_are_resized():
    image = sample("coffee.png")
    assert difference(encoded(image.convert("CMYK"), "JPEG", quality=95), image) < 2
    palette = image.quantize(32)
    assert difference(encoded(palette, "GIF"), palette.convert("RGB")) == 0


def test_a_fine_pattern_is_averaged_not_aliased():
    """clip-as-service#904: with no antialiasing, the same image gave a cosine of 0.94."""
    board = (np.indices((1500, 1500)).sum(axis=0) % 2 * 255).astype(np.uint8)
    for max_side in (None, 640):
        resize_square = load_photo(Image.fromarray(board), max_side=max_side).resize_square(224)
        assert np.abs(resize_square - 127.5).max() < 8


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
@pytest.mark.parametrize(
    ("size", "halved"),
    [((640, 480), (640, 480)), ((896, 672), (448, 336)), ((4000, 3000), (500, 375))],
)
def test_a_photo_for_a_network_is_halved_and_squashes_as_the_whole_does(kind, size, halved):
    file = io.BytesIO()
    Image.effect_mandelbrot(size, (-2, -1, 1, 1), 30).save(file, kind)
    photo, whole = load_photo(file.getvalue(), square_side=224), load_photo(file.getvalue())
    assert (photo.pixels.size, photo.box) == (halved, (0, 0, *size))
    assert np.abs(photo.resize_square(224).astype(int) - whole.resize_square(224)).mean() < 1


def test_the_callers_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(encoded(sample("coffee.png", 600), "JPEG")))
    load_photo(image, max_side=32)
    assert image.size == (600, 400)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(sample("coffee.png"), "JPEG")[:3000], "cut off"),
        (encoded(sample("coffee.png"))[:3000], "cut off"),
    ],
    ids=["empty", "html", "postscript", "half a jpeg", "half a png"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(ImageError, match=rf"bad\.jpg: .*{cause}"):
        load_photo(tmp_path / "bad.jpg")


def test_a_pipe_or_a_missing_file_is_an_error_not_a_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="not a file"):
        load_photo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="No such file"):
        load_photo(tmp_path / "gone.jpg")


def test_heic_with_no_plugin_names_what_to_install():
    script = (
        "import sys; sys.modules['pillow_heif'] = None;"
        "from sdk.preprocess.images import load_photo;"
        r"load_photo(b'\0\0\0\x18ftypheic\0\0\0\0mif1heic')"
    )
    assert "pip install pillow-heif" in python("-c", script, status=1).stderr


def test_past_the_pixel_limit_the_header_is_enough_to_refuse():
    data = bytearray(encoded(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", 20_000, 20_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageError, match=f"20000 x 20000 is past the limit of {MAX_PIXELS:,}"):
        load_photo(data)


def claiming(size, kind):
    """A small file whose header gives this size."""
    data = bytearray(encoded(Image.new("RGB", (8, 8)), kind))
    at = data.index(b"\xff\xc0") + 5 if kind == "JPEG" else data.index(b"\x9d\x01\x2a") + 3
    data[at : at + 4] = struct.pack(">HH" if kind == "JPEG" else "<HH", *size)
    return bytes(data)


@pytest.mark.parametrize(("kind", "side"), [("JPEG", 20_000), ("WEBP", 16_000)])
def test_a_huge_picture_is_called_too_large_and_not_damaged(kind, side):
    with pytest.raises(ImageError, match="reduce it first"):
        load_photo(claiming((side, side), kind))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(12000, 9000), (16320, 12240)])
def test_a_phones_largest_photo_loads_and_the_application_keeps_pillows_limit(size):
    data = encoded(Image.new("L", size, 90), "JPEG")
    assert load_photo(data, max_side=640).pixels.size == (640, 480)
    with pytest.raises((Image.DecompressionBombError, Image.DecompressionBombWarning)):
        Image.open(io.BytesIO(data))


@pytest.mark.parametrize(
    "array", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros(4, np.uint8)]
)
def test_a_wrong_array_is_refused_with_its_dtype_and_shape(array):
    with pytest.raises(ImageError, match=rf"{array.dtype} and shape \({array.shape[0]},"):
        load_photo(array)


@pytest.mark.parametrize("box", [(5, 5, 5, 9), (900, 0, 999, 9), (1, 2, 3), (0, 0, np.nan, 9)])
def test_a_box_with_no_pixels_is_refused(box):
    with pytest.raises(InputError, match="box="):
        load_photo(sample("coffee.png"), box=box)


@given(st.integers(20, 380), st.integers(20, 280), st.integers(60, 500))
def test_a_point_maps_back_to_the_original(x, y, max_side):
    array = np.zeros((300, 400, 3), np.uint8)
    array[y - 8 : y + 8, x - 8 : x + 8] = 255
    photo = load_photo(array, max_side=max_side, box=(x // 3, y // 3, 400, 300))
    weights = np.asarray(photo.pixels)[..., 0].astype(float)
    centre = (np.indices(weights.shape)[::-1] * weights).sum(axis=(1, 2)) / weights.sum() + 0.5
    assert photo.to_original(centre[None])[0] == pytest.approx((x, y), abs=0.75)


def test_hidden_and_side_files_are_passed_over_and_link_loops_end(tmp_path):
    for name in ["a.JPG", "._a.jpg", ".Trashes/b.jpg", "@eaDir/a.jpg", "notes.txt", "sub/c.heic"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert list(image_files(tmp_path)) == [str(tmp_path / "a.JPG"), str(tmp_path / "sub/c.heic")]
