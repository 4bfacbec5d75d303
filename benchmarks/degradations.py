"""Synthetic occlusion, blur, noise and lighting for a portrait, in a style drawn from `rng`.

A portrait is 192 x 192, with the eyes near (78, 92) and (114, 92) and the mouth near (96, 132).
"""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

PORTRAIT_SIDE_PIXELS = 192


def _sample_color(rng, low, high):
    return tuple((rng.uniform(low, high) + rng.normal(0, 0.1 * high, 3)).clip(0, 255).astype(int))


def _paint_layer(image, rng, draw_shape, opacity):
    """Paint at twice the size, with some shading, so that edges and surfaces are not flat."""
    layer = Image.new("RGBA", (2 * PORTRAIT_SIDE_PIXELS,) * 2)
    draw_shape(ImageDraw.Draw(layer), lambda *values: [2 * value for value in values])
    pixels = np.asarray(layer.reduce(2), float)
    texture = Image.fromarray(rng.normal(0, 1, (rng.integers(6, 40), 14)).astype("f4"))
    shade = np.asarray(texture.resize(image.size, Image.Resampling.BICUBIC))[..., None]
    paint, alpha = pixels[..., :3] + shade * rng.uniform(0, 12), pixels[..., 3:] / 255 * opacity
    return _to_image(paint * alpha + np.asarray(image) * (1 - alpha))


def _to_image(pixels):
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_dark_glasses(image, rng):
    half_width, height_above, height_below = rng.uniform((14, 8, 10), (18.5, 13, 17))
    y, lens, radius = rng.normal(92, 1.5), _sample_color(rng, 3, 40), rng.uniform(8, 36)
    rim = lens if rng.random() < 0.7 else _sample_color(rng, 20, 200)

    def draw_shape(pen, scale_points):
        pen.line(scale_points(54, y - 4, 138, y - 4), rim, int(rng.integers(3, 10)))
        for x in (76.5, 115.5):
            pen.rounded_rectangle(
                scale_points(x - half_width, y - height_above, x + half_width, y + height_below),
                radius,
                lens,
                rim,
                3,
            )

    return _paint_layer(image, rng, draw_shape, min(1, rng.uniform(0.8, 1.25)))


def add_mask(image, rng):
    top, side, chin = rng.uniform((96, 38, 152), (108, 45, 166))
    color = [(160, 200, 228), (235, 235, 235), (22, 22, 24), _sample_color(rng, 40, 200)]
    outline = (96 - side, top + 7, 96, top, 96 + side, top + 7, 90 + side, chin - 22, 96, chin)

    def draw_shape(pen, scale_points):
        pen.polygon(
            scale_points(*outline, 102 - side, chin - 22),
            color[rng.choice(4, p=[0.4, 0.2, 0.2, 0.2])],
        )

    return _paint_layer(image, rng, draw_shape, 1)


def add_glasses_and_mask(image, rng):
    return add_dark_glasses(add_mask(image, rng), rng)


def _add_noise(image, rng, strength):
    """`rng` sets the noise's color and grain size; the image's content seeds its pattern."""
    channels, side = (
        3 if rng.random() < 0.6 else 1,
        round(PORTRAIT_SIDE_PIXELS * rng.uniform(0.7, 1.6)),
    )
    pixels = np.asarray(image.resize((side, side)))
    noise = np.random.default_rng(int(pixels.sum())).normal(0, strength, (side, side, channels))
    return _to_image(pixels + noise)


def _convert_to_gray(image):
    return image.convert("L").convert("RGB")


def add_grainy_blur(image, rng):
    blurred = image.filter(ImageFilter.GaussianBlur(rng.uniform(1.5, 6)))
    return _add_noise(blurred, rng, rng.uniform(3, 16))


def add_gray_grainy_blur(image, rng):
    """Imitate a camera's night mode."""
    return add_grainy_blur(_convert_to_gray(image), rng)


def reduce_resolution(image, rng):
    """Downscale the face to a width of 19 to 36 px, and compress it."""
    side = round(rng.uniform(19, 36) * PORTRAIT_SIDE_PIXELS / 80)
    saved = io.BytesIO()
    image.resize((side, side), Image.Resampling.BOX).save(
        saved, "JPEG", quality=int(rng.integers(50, 92))
    )
    return Image.open(saved)


def add_harsh_light(image, rng):
    """Light one side and leave the other in noisy shadow. Half of the styles are gray."""
    angle, (y, x) = rng.choice([0, np.pi]) + rng.normal(0, 0.6), np.indices(image.size)
    distance = (x - 96) * np.cos(angle) + (y - 106) * np.sin(angle) + rng.uniform(-22, 10)
    light = rng.uniform(0.02, 0.2) + rng.uniform(0.6, 1.4) / (
        1 + np.exp(-distance / rng.uniform(3, 12))
    )
    lit = _add_noise(_to_image(np.asarray(image) * light[..., None]), rng, rng.uniform(1, 4))
    return _convert_to_gray(lit) if rng.random() < 0.5 else lit


DEGRADATIONS = (
    add_dark_glasses,
    add_mask,
    add_glasses_and_mask,
    add_grainy_blur,
    add_gray_grainy_blur,
    reduce_resolution,
    add_harsh_light,
)
