"""Pictures as people have them: odd metadata, colour spaces, transparency, and their arrays."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from sdk import ImageError
from sdk._util.files import image_files
from sdk.preprocess import images
from sdk.preprocess.images import load_photo
from tests.helpers import sample, touch
from tests.sdk.test_images import difference, encoded, pixels

COFFEE = sample("coffee.png")


def test_a_mistyped_exif_tag_leaves_the_picture_upright():
    # The orientation, and a resolution that is text where a rational belongs.
    tags = struct.pack("<HHHIHH", 2, 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    turned = encoded(COFFEE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)
    assert difference(turned, COFFEE) < 3


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF", b"Exif\0\0II*\0\xff", b"Exif\0\0MM\0*"])
def test_unreadable_exif_is_ignored(kind, exif):
    assert difference(encoded(COFFEE, kind, exif=exif), COFFEE) < 4


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_needs_all_its_pixels_but_not_its_end_marker(progressive):
    data = encoded(COFFEE, "JPEG", progressive=progressive)
    assert (pixels(data[:-2]) == pixels(data)).all()
    for share in (0.3, 0.6, 0.95):
        with pytest.raises(ImageError, match="cut off"):
            load_photo(data[: int(share * len(data))])


def test_a_png_may_hold_megabytes_of_text_or_lack_its_end():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "history " * 500_000, zip=True)
    assert difference(encoded(COFFEE, pnginfo=text), COFFEE) == 0
    assert difference(encoded(COFFEE)[:-12], COFFEE) == 0


def linear_profile():
    """sRGB's profile, with each tone curve replaced by a gamma of 1."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag in (b"rTRC", b"gTRC", b"bTRC"):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        profile[offset : offset + 14] = b"curv" + struct.pack(">IIH", 0, 1, 256)
    return bytes(profile)


def linear(image):
    signal = np.asarray(image) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def with_chunk(image, name, data):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(name, data)
    return encoded(image, pnginfo=chunks)


def test_linear_light_is_shown_as_a_viewer_shows_it_and_keeps_its_digest():
    stored = Image.fromarray(np.rint(linear(COFFEE) * 255).astype(np.uint8))
    assert difference(stored, COFFEE) > 25
    for data in (
        encoded(stored, icc_profile=linear_profile()),
        with_chunk(stored, b"gAMA", struct.pack(">I", 100_000)),
    ):
        assert difference(data, COFFEE) < 2
        assert load_photo(data).digest() == load_photo(stored).digest()


@pytest.mark.parametrize("profile", [b"junk", b"\0" * 16 + b"RGB " + b"\0" * 200, None])
def test_a_broken_profile_or_srgbs_own_changes_nothing(profile):
    profile = profile or ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert difference(encoded(COFFEE, icc_profile=profile), COFFEE) == 0


def test_hdr_is_tone_mapped():
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    power = (linear(COFFEE) @ np.transpose(to_bt2020) * 203 / 10_000) ** (2610 / 16384)
    signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    stored = Image.fromarray(np.rint(signal * 255).astype(np.uint8))
    assert difference(stored, COFFEE) > 20
    assert difference(with_chunk(stored, b"cICP", bytes([9, 16, 0, 1])), COFFEE) < 3
    pillow_heif = pytest.importorskip("pillow_heif")
    options = {"color_primaries": 9, "transfer_characteristics": 16, "quality": -1, "chroma": 444}
    pillow_heif.from_pillow(stored).save(file := io.BytesIO(), save_nclx_profile=True, **options)
    assert difference(file, COFFEE) < 4


@pytest.mark.parametrize("ink, behind", [("white", 0), ("black", 255), ("red", 255)])
def test_artwork_on_transparency_stands_out(ink, behind):
    logo = Image.new("RGBA", (200, 100), (255, 255, 255, 0))
    ImageDraw.Draw(logo).ellipse((20, 20, 120, 80), outline=ink, width=6)
    shown = pixels(encoded(logo))
    assert (shown[0] == behind).all() and np.ptp(shown) == 255


@pytest.mark.parametrize(
    "dtype, scale, hot", [("u2", 4, 65535), ("f4", 1 / 255, 1.02), ("f4", 1 / 255, 9e4)]
)
def test_a_hot_pixel_does_not_blacken_deep_grey(dtype, scale, hot):
    grey = COFFEE.convert("L")
    values = (np.asarray(grey, float) * scale).astype(dtype)
    values[0, 0] = hot
    assert difference(encoded(Image.fromarray(values), "TIFF"), grey) < 3


def test_a_tiff_of_float_colours_is_refused_as_what_it_is():
    data = encoded(COFFEE, "TIFF").replace(
        struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 32, 32, 32), 1
    )
    with pytest.raises(ImageError, match="kind of TIFF"):
        load_photo(data)


def test_an_open_file_is_one_image_wherever_it_stands(retriever, tmp_path):
    with (tmp_path / "upload").open("w+b") as file:
        COFFEE.save(file, "PNG")
        assert retriever.add({"cup": file}).added == 1 and retriever.search(file)[0].verified
    with pytest.raises(ImageError, match="mode 'rb'"):
        load_photo(file)
    with (tmp_path / "upload").open() as text, pytest.raises(ImageError, match="mode 'rb'"):
        load_photo(text)


def test_unread_formats_are_reported_unless_a_jpeg_lies_beside_them(retriever, tmp_path):
    touch(tmp_path / "photos", "one.CR3", "two.jxl", "@Recycle/a.jpg", "#snapshot/1/a.jpg")
    COFFEE.save(tmp_path / "photos/one.JPG")
    assert len(list(image_files(tmp_path / "photos"))) == 2
    report = retriever.add(tmp_path / "photos")
    assert report.added == 1 and ".jxl files are not read" in report.failed[0].cause


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_converting_in_bands_gives_what_converting_whole_does(mode, monkeypatch):
    image = sample("coffee.png", 600)
    data = encoded(image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode))
    whole = pixels(data, max_side=64)
    monkeypatch.setattr(images, "_WHOLE_PIXELS", 1000)
    monkeypatch.setattr(images, "_BAND_PIXELS", 9000)
    assert np.abs(pixels(data, max_side=64) - whole).max() <= 1


def test_a_large_array_is_halved_first_and_shows_the_same():
    array = np.asarray(sample("coffee.png", 600).resize((3001, 2003)))
    for box in (None, (1000, 500, 3001, 2003)):
        fast, exact = (pixels(array, max_side=400, box=box, exact=x) for x in (False, True))
        assert np.abs(fast - exact).mean() < 0.5
    assert (exact == pixels(encoded(Image.fromarray(array), "BMP"), max_side=400, box=box)).all()


def test_grey_and_four_channel_arrays_are_taken():
    grey = np.asarray(COFFEE.convert("L"))
    assert (pixels(grey) == pixels(grey[..., None])).all() and (pixels(grey)[..., 1] == grey).all()
    rgba = np.asarray(COFFEE.convert("RGBA")).copy()
    rgba[:9, :, 3] = 0
    assert (pixels(rgba)[:9] == 255).all() and (pixels(rgba)[9:] == pixels(COFFEE)[9:]).all()
