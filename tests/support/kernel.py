"""The converter's way from bytes to pixels, stopped before encoding."""

from beam_pipeline import Config
from beam_pipeline.encoding.image import decode, resize
from beam_pipeline.sample.geometry import fit_geometry


def stored_pixels(data, fit="crop", **options):
    config = Config(input="in", output="out", **options)
    picture = decode.decode(data, config, fit)
    where = fit_geometry(picture.upright_size, (*config.image_size, None)[0], fit)
    turn = {"orientation": picture.orientation, "shrink": picture.shrink}
    return resize.transform(picture.pixels, where, config.interpolation, **turn)
