"""The converter's way from bytes to pixels and to records, with no graph around it."""

from beam_pipeline import Config
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.fetch import Fetched, fetch
from beam_pipeline.encoding.image import decode, resize
from beam_pipeline.encoding.pixels import convert_file, with_measures
from beam_pipeline.encoding.records import build_records
from beam_pipeline.sample.geometry import fit_geometry


def encode_options(**options):
    return Config(input="in", output="out", **options).view(EncodeOptions)


def stored_pixels(data, fit="crop", **options):
    options = encode_options(**options)
    picture = decode.decode(data, options, fit)
    where = fit_geometry(picture.upright_size, (*options.image_size, None)[0], fit)
    turn = {"orientation": picture.orientation, "shrink": picture.shrink}
    return resize.transform(picture.pixels, where, options.interpolation, **turn)


def make_records(sample, data, spec):
    """The framed record of each size, and the image's row."""
    class_mask = fetch(sample, spec.fetching).class_mask
    [file] = with_measures([convert_file(sample, 1, Fetched(data, class_mask), spec)])
    return build_records(sample, 1, file, spec)
