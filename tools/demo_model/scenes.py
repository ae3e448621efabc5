"""The pictures that the demo model learns from: flat landscapes with one coloured subject, drawn in batches.

Coordinates run from -1 to 1 with y downwards. Shapes are signed distances, negative inside, so edges are smooth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from networks import SIDE
from torch import Tensor

COLOURS = {
    "red": "e0312f",
    "orange": "f7861b",
    "yellow": "fbd534",
    "green": "23a047",
    "blue": "2563e0",
    "purple": "8a3fd1",
    "pink": "f780bf",
    "white": "f7f7f2",
}
TIMES = ("day", "sunset", "night")
PLACES = ("meadow", "sea", "desert", "snow")
SIDES = ("left", "middle", "right")

Number = Tensor | float


def rgb(*codes: str) -> Tensor:
    """Hexadecimal colours as a (count, 3, 1, 1) tensor."""
    return torch.tensor([list(bytes.fromhex(code)) for code in codes]).view(-1, 3, 1, 1) / 255


class Canvas:
    """A batch of pictures, and for each pixel the number of the shape that lies on top."""

    def __init__(self, count: int, size: int) -> None:
        self.pixel = 2 / size
        centres = (torch.arange(size) + 0.5) * self.pixel - 1
        self.count = count
        self.x, self.y = centres.view(1, 1, 1, -1), centres.view(1, 1, -1, 1)
        self.pixels = torch.zeros(count, 3, size, size)
        self.shapes = torch.zeros(count, 1, size, size, dtype=torch.uint8)
        self.painted = 0
        self.scale: Number = 1.0
        self.light: Number = 1.0

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.count, 1, 1, 1)

    def move_to(self, x: Tensor, y: Tensor, scale: Tensor) -> None:
        self.x, self.y, self.scale = (self.x - x) / scale, (self.y - y) / scale, scale

    def wash(self, amount: Tensor, colour: Tensor) -> None:
        self.pixels = torch.lerp(self.pixels, colour, amount)

    def paint(self, distance: Tensor, colour: Tensor, opacity: Number = 1.0, *, outlined: bool = True) -> None:
        cover = (0.5 - distance * (self.scale / (1.3 * self.pixel))).clamp(0, 1) * opacity
        self.wash(cover, colour * self.light)
        if outlined:
            self.painted += 1
            self.shapes = torch.where(cover > 0.5, self.painted, self.shapes)

    def disc(self, x: Number, y: Number, radius: Number, squash: float = 1.0) -> Tensor:
        return torch.hypot((self.x - x) / squash, self.y - y) - radius

    def box(self, x: float, top: float, bottom: float, half_width: float) -> Tensor:
        return torch.maximum((self.x - x).abs() - half_width, torch.maximum(top - self.y, self.y - bottom))

    def polygon(self, *corners: tuple[float, float]) -> Tensor:
        """A convex polygon, with its corners in clockwise order."""
        sides = []
        for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
            length = ((x1 - x0) ** 2 + (y1 - y0) ** 2) ** 0.5
            sides.append((self.x - x0) * ((y1 - y0) / length) - (self.y - y0) * ((x1 - x0) / length))
        return union(sides, torch.maximum)


def union(distances: Sequence[Tensor], combine: Callable[[Tensor, Tensor], Tensor] = torch.minimum) -> Tensor:
    return distances[0] if len(distances) == 1 else combine(distances[0], union(distances[1:], combine))


# Each subject stands on the origin and is about one unit tall. `lamp` is the colour of its windows.
def house(c: Canvas, colour: Tensor, lamp: Tensor) -> None:
    c.paint(c.box(0.27, -0.92, -0.6, 0.07), rgb("6b4a42"))
    c.paint(c.box(0, -0.56, 0, 0.45), colour)
    c.paint(c.polygon((0, -0.98), (0.58, -0.54), (-0.58, -0.54)), 0.25 * colour + 0.75 * rgb("46323c"))
    c.paint(c.box(-0.19, -0.36, 0, 0.1), rgb("4d3229"))
    c.paint(c.box(0.19, -0.41, -0.17, 0.12), lamp)


def tree(c: Canvas, colour: Tensor, lamp: Tensor) -> None:
    c.paint(c.polygon((-0.05, -0.5), (0.05, -0.5), (0.09, 0), (-0.09, 0)), rgb("68432b"))
    crown = union(
        [c.disc(0, -0.78, 0.28), c.disc(-0.24, -0.56, 0.24), c.disc(0.24, -0.56, 0.24), c.disc(0, -0.55, 0.2)]
    )
    c.paint(crown, colour * (0.9 - 0.45 * (c.y + 0.6) - 0.12 * c.x).clamp(0.6, 1))


def boat(c: Canvas, colour: Tensor, lamp: Tensor) -> None:
    c.paint(c.polygon((0, -1.08), (0.48, -0.27), (0, -0.27)), colour)
    c.paint(c.polygon((-0.07, -0.92), (-0.07, -0.27), (-0.44, -0.27)), rgb("fbf3df"))
    c.paint(c.polygon((-0.56, -0.2), (0.56, -0.2), (0.38, 0), (-0.38, 0)), 0.72 * colour)


def lighthouse(c: Canvas, colour: Tensor, lamp: Tensor) -> None:
    beaming = (lamp[:, :1] > 0.9).float()
    c.wash(0.75 * beaming * torch.exp(-((c.disc(0, -0.93, 0) / 0.3) ** 2)), rgb("fff0b0"))
    tower = c.polygon((-0.14, -0.82), (0.14, -0.82), (0.25, 0), (-0.25, 0))
    c.paint(tower, colour)
    c.paint(torch.maximum(tower, (c.y + 0.42).abs() - 0.1), rgb("fbf3df"))
    c.paint(c.box(0, -1.02, -0.84, 0.11), lamp)
    c.paint(c.box(0, -0.86, -0.79, 0.2), rgb("37303f"))
    c.paint(c.polygon((0, -1.18), (0.19, -1.01), (-0.19, -1.01)), 0.72 * colour)


def balloon(c: Canvas, colour: Tensor, lamp: Tensor) -> None:
    envelope = union([c.disc(0, -0.92, 0.38), c.polygon((-0.3, -0.69), (0.3, -0.69), (0.08, -0.41), (-0.08, -0.41))])
    c.paint(envelope, colour * (0.94 - 0.25 * c.x).clamp(max=1))
    c.paint(torch.maximum(envelope, c.disc(0, -0.86, 0.45, squash=0.22)), rgb("fbf3df"))
    c.paint(c.box(0, -0.35, -0.22, 0.085), rgb("68432b"))


SUBJECTS = {draw.__name__: draw for draw in (house, tree, boat, lighthouse, balloon)}


def sky(c: Canvas, time: Tensor, horizon: Tensor, subject_x: Tensor) -> Tensor:
    """Paint the sky, with the sun or moon on the side that the subject leaves free. Returns the light's x."""
    height = ((c.y + 1) / (horizon + 1)).clamp(0, 1)
    top, middle = rgb("3d8fe6", "4b3a8c", "080d2b")[time], rgb("7cc0f5", "e8647c", "151f52")[time]
    c.wash(torch.ones(1), torch.lerp(top, middle, (2 * height).clamp(max=1)))
    c.wash((2 * height - 1).clamp(min=0), rgb("d8f0fb", "ffc46b", "35478a")[time])
    is_sunset, is_night = ((time == index).float().view(-1, 1, 1, 1) for index in (1, 2))
    x = -subject_x.sign() * c.uniform(0.55, 0.7)
    y = torch.lerp(c.uniform(-0.72, -0.6), horizon - c.uniform(0.3, 0.4), is_sunset)
    for star_x, star_y in ((-0.2, -0.84), (0.3, -0.7), (0.78, -0.86), (0.86, -0.42), (-0.86, -0.3)):
        star = c.disc(star_x * -x.sign(), star_y, 0.018)
        c.paint(star, rgb("e6ebff"), is_night, outlined=False)
    light, glow = c.disc(x, y, 0.13 + 0.05 * is_sunset), rgb("fff7c9", "ffe9a3", "eef1ff")[time]
    c.wash((0.55 - 0.3 * is_night) * torch.exp(-light.clamp(min=0) / 0.14), glow)
    c.paint(light, glow)
    x0, y0 = -x * c.uniform(0.6, 1.1), c.uniform(-0.74, -0.6)
    cloud = union([c.disc(x0, y0, 0.065, 4.0), c.disc(x0 - 0.04, y0 - 0.06, 0.085, 1.5)])
    c.paint(cloud, rgb("ffffff", "f7a8a0", "000000")[time], 0.85 * (1 - is_night))
    return x


def land(c: Canvas, time: Tensor, place: Tensor, horizon: Tensor, light_x: Tensor) -> None:
    haze = rgb("b5d9f2", "c8688a", "222e66")[time]
    tint = rgb("ffffff", "e0a596", "4a5a94")[time]
    is_sea = (place == PLACES.index("sea")).float().view(-1, 1, 1, 1)
    phase = c.uniform(0, 6.283)
    peaks = torch.asin(0.985 * torch.sin(5.2 * c.x + phase)) / 1.4
    ridge = horizon - 0.13 - 0.1 * peaks - 0.05 * torch.sin(2.1 * c.x + phase) + 0.07 * is_sea
    c.paint(ridge - c.y, torch.lerp(rgb("4f7fa8", "4f7fa8", "c4764d", "8fa8cf")[place] * tint, haze, 0.4))
    far, near = rgb("8fce62", "4db4dc", "f3cd86", "f4f8ff")[place], rgb("4da34a", "1b6fb3", "dd9f52", "c6d8f0")[place]
    depth = ((c.y - horizon) / (1 - horizon)).clamp(0, 1)
    roll = 1 - is_sea
    reflected = is_sea * rgb("000000", "780008", "000000")[time] * (1 - 0.6 * depth)
    c.paint(
        horizon + roll * 0.045 * torch.sin(2.4 * c.x - phase) - c.y,
        torch.lerp(far, near, 0.9 * depth) * tint + reflected,
    )
    glitter = torch.exp(-(((c.x - light_x) / (0.1 + 0.14 * depth)) ** 2)) * (1 - depth) * (c.y > horizon)
    c.wash(0.6 * is_sea * glitter, rgb("d9f3ff", "ffcf80", "aebbf0")[time])
    c.paint(0.8 + 0.07 * torch.sin(1.9 * c.x + phase) - c.y, 0.9 * near * tint, roll)


@dataclass
class Scenes:
    pixels: Tensor  # (count, 3, size, size), uint8
    outlines: Tensor  # (count, 1, size, size), bool
    facts: Tensor  # (count, 5): the indices of the subject, colour, time, place and side


def draw(subject: str, count: int, size: int) -> Scenes:
    """Random scenes of one subject, on the default device."""
    c = Canvas(count, size)
    colour, time, place = (torch.randint(len(kinds), (count,)) for kinds in (COLOURS, TIMES, PLACES))
    if subject == "boat":
        place.fill_(PLACES.index("sea"))
    x, y, horizon = c.uniform(-0.48, 0.48), c.uniform(0.56, 0.7), c.uniform(0.2, 0.32)
    land(c, time, place, horizon, sky(c, time, horizon, x))

    c.move_to(x, y - (0.1 if subject == "balloon" else 0), c.uniform(0.85, 1.1))
    if subject not in ("boat", "balloon"):
        is_sea = (place == PLACES.index("sea")).float().view(-1, 1, 1, 1)
        island = torch.maximum(c.disc(0, 0.09, 0.15, 4.6), c.y - 0.11)
        c.paint(island, rgb("e8cf94", "c4906e", "4f5478")[time], is_sea)
    if subject != "balloon":
        c.paint(c.disc(0, 0.01, 0.055, 9.0), rgb("101830"), 0.25, outlined=False)
    behind = c.painted
    c.light = rgb("ffffff", "fcebe0", "d8dbec")[time]
    SUBJECTS[subject](c, rgb(*COLOURS.values())[colour], rgb("bfe6fa", "ffdf80", "ffe680")[time] / c.light)

    side = torch.bucketize(x.flatten(), torch.tensor([-0.2, 0.2]))
    facts = torch.stack([torch.full_like(time, list(SUBJECTS).index(subject)), colour, time, place, side], 1)
    return Scenes((c.pixels.clamp(0, 1) * 255).round().byte(), outlines(c, behind), facts)


def draw_all(rounds: int, count: int, size: int = SIDE) -> Scenes:
    """So many batches of `count` scenes for each subject."""
    drawn = [draw(subject, count, size) for subject in SUBJECTS for _ in range(rounds)]
    return Scenes(*(torch.cat(parts) for parts in zip(*(vars(part).values() for part in drawn), strict=True)))


def outlines(c: Canvas, behind: int) -> Tensor:
    """A control picture for each scene: the subject's silhouette, its parts, every shape, or detected edges."""
    style = torch.randint(5, (c.count, 1, 1, 1))
    on_subject = c.shapes > behind
    regions = torch.where(style == 0, on_subject, torch.where(style == 1, c.shapes * on_subject, c.shapes)).float()
    padded = F.pad(regions, (0, 1, 0, 1), mode="replicate")
    lines = ((regions != padded[..., 1:, :-1]) | (regions != padded[..., :-1, 1:])).float()
    lines = torch.where(c.uniform(0, 1) < 0.3, F.max_pool2d(lines, 3, 1, 1), lines)
    return torch.where(style >= 3, thin_edges(c.pixels, c.uniform(0.25, 0.7)), lines > 0)


def thin_edges(pixels: Tensor, threshold: Tensor) -> Tensor:
    """Canny's detector without its hysteresis, on the strongest channel or on grey."""
    grey = (pixels * rgb("4c961d")).sum(1, keepdim=True)
    p = F.pad(torch.where(torch.rand_like(threshold) < 0.5, grey, pixels), (1, 1, 1, 1), mode="replicate")
    across, down = p[..., 2:] - p[..., :-2], p[..., 2:, :] - p[..., :-2, :]
    dx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    dy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    strength, channel = (dx.abs() + dy.abs()).max(1, keepdim=True)
    s = F.pad(strength, (1, 1, 1, 1))
    peak_across = (strength > s[..., 1:-1, :-2]) & (strength >= s[..., 1:-1, 2:])
    peak_down = (strength > s[..., :-2, 1:-1]) & (strength >= s[..., 2:, 1:-1])
    steep = (dx.abs() > dy.abs()).gather(1, channel)
    return torch.where(steep, peak_across, peak_down) & (strength > threshold)
