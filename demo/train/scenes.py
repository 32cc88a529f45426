"""Generated clips of a boat and a balloon before rolling hills: the demo's own, and others drawn at random."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

import torch

FRAMES, HEIGHT, WIDTH = 33, 240, 416

Colour = tuple[float, float, float]
Point = tuple[float, float]
Position = float | torch.Tensor  # A tensor holds one value for each frame.

_SHORE = 178
_WHITE, _INK = (255, 252, 244), (38, 34, 74)
# Each letter is a few pen strokes in a unit square, so no font is needed.
_STROKES: dict[str, list[list[Point]]] = {
    "T": [[(0, 0), (1, 0)], [(0.5, 0), (0.5, 1)]],
    "A": [[(0, 1), (0.5, 0), (1, 1)], [(0.2, 0.68), (0.8, 0.68)]],
    "C": [[(0.56 + 0.56 * math.cos(turn / 4), 0.5 + 0.5 * math.sin(turn / 4)) for turn in range(3, 23)]],
    "I": [[(0.5, 0), (0.5, 1)], [(0.2, 0), (0.8, 0)], [(0.2, 1), (0.8, 1)]],
}


@dataclass(frozen=True)
class _Scene:
    """The defaults are the demo. Lengths are in pixels."""

    sky: tuple[Colour, ...] = ((44, 104, 200), (255, 206, 160))
    sun: Colour = (255, 232, 120)
    hills: tuple[Colour, ...] = ((132, 138, 190), (72, 148, 120), (40, 110, 72))
    water: tuple[Colour, ...] = ((84, 168, 208), (22, 72, 138))
    stripes: tuple[Colour, ...] = ((228, 56, 62), (255, 214, 92))
    letters: Colour = _WHITE
    word: str = "TACIT"
    word_corner: Point = (112, 26)
    letter_height: float = 42
    landscape_shift: float = 0
    speed: float = 1


class _Canvas:
    """Shapes are given as each pixel's distance from their outline, negative inside."""

    def __init__(self, device: torch.device) -> None:
        self.frame = torch.arange(FRAMES, device=device).float().view(-1, 1, 1)
        self.y = torch.arange(HEIGHT, device=device).float().view(1, -1, 1)
        self.x = torch.arange(WIDTH, device=device).float().view(1, 1, -1)
        self.pixels = torch.zeros(FRAMES, HEIGHT, WIDTH, 3, device=device)

    def tint(self, opacity: torch.Tensor, colour: Colour) -> None:
        self.pixels.lerp_(self.pixels.new_tensor(colour), opacity.clamp(0, 1)[..., None])

    def fill(self, distance: torch.Tensor, colour: Colour, blur: float = 1.5) -> None:
        self.tint(0.5 - distance / blur, colour)

    def disc(self, x: Position, y: Position, radius: float) -> torch.Tensor:
        return torch.hypot(self.x - x, self.y - y) - radius

    def polygon(self, x: Position, y: Position, corners: list[Point]) -> torch.Tensor:
        """A convex polygon whose corners run clockwise, relative to (x, y)."""
        sides = [
            ((self.x - x - x0) * (y1 - y0) - (self.y - y - y0) * (x1 - x0)) / math.hypot(x1 - x0, y1 - y0)
            for (x0, y0), (x1, y1) in pairwise([*corners, corners[0]])
        ]
        return torch.stack(sides).amax(0)

    def line(self, start: Point, end: Point) -> torch.Tensor:
        across, down = end[0] - start[0], end[1] - start[1]
        x, y = self.x - start[0], self.y - start[1]
        along = ((x * across + y * down) / (across**2 + down**2)).clamp(0, 1)
        return torch.hypot(x - along * across, y - along * down)


def _draw_sky(canvas: _Canvas, scene: _Scene, time: torch.Tensor) -> None:
    canvas.tint(torch.ones_like(canvas.y), scene.sky[0])
    canvas.tint((canvas.y / 140) ** 1.6, scene.sky[1])
    sun = canvas.disc(346, 112 - 0.7 * time, 24)
    canvas.tint(0.7 * torch.exp(-sun.clamp(min=0) / 22), scene.sun)
    canvas.fill(sun, scene.sun)
    for x, y, drift in ((150, 100, 0.6), (378, 34, -0.5)):
        puffs = [
            canvas.disc(x + drift * time + offset, y - radius / 2, radius)
            for offset, radius in ((-19, 9), (-4, 15), (13, 11), (25, 7))
        ]
        canvas.fill(torch.maximum(torch.stack(puffs).amin(0), canvas.y - y - 2), _WHITE, blur=3)


def _draw_land_and_water(canvas: _Canvas, scene: _Scene, time: torch.Tensor) -> None:
    for nearness, colour in enumerate(scene.hills):
        x = canvas.x + scene.landscape_shift + 0.3 * nearness * time
        ridge = 128 + 17 * nearness + 10 * torch.sin(x / 47 + 2.3 * nearness) + 4 * torch.sin(x / 21 + nearness)
        canvas.fill(ridge - canvas.y, colour)
    depth = (canvas.y - _SHORE) / (HEIGHT - _SHORE)
    canvas.fill(_SHORE - canvas.y, scene.water[0])
    canvas.tint(depth, scene.water[1])
    swell = torch.sin(canvas.y / 2.4 + 1.3 * torch.sin(canvas.x / 19 - time / 6))
    glitter = 0.1 + 0.6 * torch.exp(-(((canvas.x - 346) / 30) ** 2))
    canvas.tint(swell.clamp(min=0) ** 2 * glitter * (8 * depth).clamp(0, 1), scene.sun)


def _draw_boat(canvas: _Canvas, scene: _Scene, time: torch.Tensor) -> None:
    x, y = 140 + 2.5 * time, 203 + 2 * torch.sin(time / 4)
    canvas.fill(canvas.polygon(x, y, [(-2, -64), (2, -64), (2, 1), (-2, 1)]), _INK)
    canvas.fill(canvas.polygon(x, y, [(-3, -62), (-3, -5), (-36, -5)]), _WHITE)
    canvas.fill(canvas.polygon(x, y, [(3, -54), (31, -5), (3, -5)]), scene.stripes[1])
    canvas.fill(canvas.polygon(x, y, [(-40, 0), (42, 0), (27, 15), (-31, 15)]), scene.stripes[0])


def _draw_balloon(canvas: _Canvas, scene: _Scene, time: torch.Tensor) -> None:
    x, y, radius = 46 + 0.5 * time, 84 - 1.2 * time, 27
    neck = canvas.polygon(x, y, [(-21, 17), (21, 17), (6, 36), (-6, 36)])
    envelope = torch.minimum(canvas.disc(x, y, radius), neck)
    half_width = ((radius + 1) ** 2 - (0.75 * (canvas.y - y)) ** 2).clamp(min=16).sqrt()
    gores = 3 * torch.cos(2.5 * math.pi * (canvas.x - x) / half_width)
    canvas.fill(envelope, scene.stripes[0])
    canvas.fill(torch.maximum(envelope, gores), scene.stripes[1])
    canvas.fill(canvas.polygon(x, y, [(-7, 40), (7, 40), (5, 50), (-5, 50)]), _INK)


def _draw_word(canvas: _Canvas, scene: _Scene) -> None:
    (left, top), height = scene.word_corner, scene.letter_height
    lines = [
        canvas.line(start, end)
        for place, letter in enumerate(scene.word)
        for stroke in _STROKES[letter]
        for start, end in pairwise((left + height * (place + 0.72 * x), top + height * y) for x, y in stroke)
    ]
    word = torch.stack(lines).amin(0) - height / 10
    canvas.fill(word - 2.5, _INK)
    canvas.fill(word, scene.letters)


def _render(scene: _Scene, device: torch.device) -> torch.Tensor:
    canvas = _Canvas(device)
    time = scene.speed * canvas.frame
    for draw in (_draw_sky, _draw_land_and_water, _draw_boat, _draw_balloon):
        draw(canvas, scene, time)
    _draw_word(canvas, scene)
    return canvas.pixels.round().byte()


def demo_clip(device: torch.device) -> torch.Tensor:
    """uint8, as (frames, height, width, 3)."""
    return _render(_Scene(), device)


def random_clip(chance: random.Random, device: torch.device) -> torch.Tensor:
    """Like `demo_clip`, with other colours, letters, hills and speed, and perhaps mirrored."""

    def colour() -> Colour:
        return chance.uniform(0, 255), chance.uniform(0, 255), chance.uniform(0, 255)

    scene = _Scene(
        sky=(colour(), colour()),
        sun=colour(),
        hills=(colour(), colour(), colour()),
        water=(colour(), colour()),
        stripes=(colour(), colour()),
        letters=colour(),
        word="".join(chance.choices(list(_STROKES), k=6)),
        word_corner=(chance.uniform(10, 180), chance.uniform(10, 170)),
        letter_height=chance.uniform(28, 60),
        landscape_shift=chance.uniform(0, 2000),
        speed=chance.uniform(-1.5, 1.5),
    )
    return _render(scene, device).flip([axis for axis in (1, 2) if chance.random() < 0.5])
