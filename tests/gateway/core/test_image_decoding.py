"""Any image file becomes the picture that its owner sees, or is refused."""

import io
import random

import PIL.Image
import PIL.ImageOps
import pytest

from tests.support.vision import circle, saved
from tokenway.gateway.core.prompting.images.decoding import BadImageError, convert, read_header

ORIENTATION = PIL.Image.ExifTags.Base.Orientation


def shown(data):
    picture = PIL.Image.open(io.BytesIO(convert(data) or data))
    assert (picture.format in ("PNG", "JPEG"), picture.mode, dict(picture.getexif())) == (True, "RGB", {})
    return picture


@pytest.mark.parametrize("format", ["GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_other_formats_are_read(format):
    assert shown(circle("red", format)).getpixel((128, 128)) == pytest.approx((255, 0, 0), abs=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photo_is_turned_upright(format, orientation):
    (exif := PIL.Image.Exif())[ORIENTATION] = orientation
    (picture := PIL.Image.new("RGB", (64, 32))).paste("white", (0, 0, 32, 16))
    data = saved(picture, format, exif=exif)
    upright, wanted = shown(data), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    corners = [(x, y) for x in (4, wanted.width - 4) for y in (4, wanted.height - 4)]
    assert (upright.size, upright.format) == (wanted.size, "JPEG" if format == "JPEG" else "PNG")
    assert [upright.getpixel(it)[0] > 128 for it in corners] == [wanted.getpixel(it)[0] > 128 for it in corners]


def test_transparency_is_white():
    assert shown(saved(PIL.Image.new("RGBA", (2, 2)), "PNG")).getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize(
    ("mode", "format", "values"),
    [
        ("I;16", "PNG", (257 * 100, 257 * 200)),
        ("I;16", "PPM", (257 * 100, 257 * 200)),
        ("I;16", "TIFF", (257 * 100, 257 * 200)),
        ("I", "TIFF", (257 * 100, 257 * 200)),
        ("I", "TIFF", (100, 200)),
        ("F", "TIFF", (100 / 255, 200 / 255)),
        ("F", "TIFF", (100, 200)),
    ],
)
def test_depth_is_scaled(mode, format, values):
    picture = PIL.Image.new(mode, (2, 1), values[0])
    picture.putpixel((1, 0), values[1])
    seen = shown(saved(picture, format))
    assert (seen.getpixel((0, 0)), seen.getpixel((1, 0))) == ((100,) * 3, (200,) * 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"no TIFF header", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff"])
def test_good_pixels_with_bad_exif_are_shown(format, exif):
    data = saved(PIL.Image.new("RGB", (8, 8), "red"), format, exif=b"Exif\0\0" + exif)
    assert shown(data).getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=6)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [8000, 10_000, 20_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    with pytest.raises(BadImageError, match="more than 50000000 pixels"):
        read_header(b"P6 %d %d 255 " % (side, side))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:Image size")
def test_any_damage_is_a_refusal_or_a_picture():
    rng, outcomes = random.Random(0), set()
    for format in ["PNG", "JPEG", "GIF", "WEBP", "TIFF"] * 30:
        data = bytearray(circle("red", format, (16, 16)))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_header(bytes(data))
            convert(bytes(data))
            outcomes.add("picture")
        except BadImageError:
            outcomes.add("refusal")
    assert outcomes == {"picture", "refusal"}
