"""Draws the picture that ComfyUI's template browser shows for each example: `python tests/support/thumbnails.py`."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 400
CARDS = {
    "decode_latent": ("The demo", "Latent to video file", "Needs no model"),
    "round_trip": ("Round trip", "Encode, then decode", "Needs no model"),
    "wan_text_to_video": ("Wan 2.1", "Text to video", "Needs Wan's files"),
    "wan_image_to_video": ("Wan 2.1", "Image to video", "Needs Wan's files"),
    "sd15_safe_gemm": ("Safe GEMM", "Around cuBLAS errors", "Needs SD 1.5"),
    "unaligned_matmul": ("Matmul", "A product of odd sizes", "Needs no model"),
    "conv3d": ("Conv3D", "One convolution, timed", "Needs no model"),
    "doctor": ("Doctor", "What works here", "Needs no model"),
}


def card(title, subject, needs):
    top = "#1d6b5a" if needs == "Needs no model" else "#2f55a4"
    layers = [Image.new("RGB", (SIDE, SIDE), colour) for colour in ("#14161c", top)]
    picture = Image.composite(*layers, Image.linear_gradient("L").resize((SIDE, SIDE)))
    for text, y, size, colour in ((title, 160, 60, "white"), (subject, 225, 30, "white"), (needs, 280, 24, "#b8c2d0")):
        ImageDraw.Draw(picture).text((SIDE / 2, y), text, colour, ImageFont.load_default(size), anchor="mm")
    return picture


if __name__ == "__main__":
    for name, lines in CARDS.items():
        card(*lines).save(Path(__file__).parents[2] / "workflows" / f"{name}.jpg", quality=85, optimize=True)
