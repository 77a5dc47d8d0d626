"""Defines `beam_pipeline.plan`, which estimates a conversion without running it."""

import tempfile
import time
from typing import Any

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, open_request
from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import commits
from beam_pipeline.pipeline.plan import read_metadata
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import add_warnings


def plan(
    input: Inputs | None = None,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    **options: Any,
) -> Estimate:
    """Estimates what `convert` would write, given the same arguments.

    It lists the whole input, and converts a sample of the images in memory. It writes nothing to
    `output`, and it runs on this machine even if `beam_args` name another runner.

    Args:
        input: The images, as for `convert`. It may be left out if the option `base` is given.
        output: The data set's folder, which is optional. If it is given, the plan also warns when
            `convert` would replace what the folder holds, or would refuse to.
        beam_args: Beam's own flags, as for `convert`.
        **options: The options of `convert`, such as `image_size` and `splits`. Give `base`, and no
            `input`, to see what `update` would change in that data set.

    Returns:
        An estimate with the fields below. Counts of images are exact, except that rejected images
        and duplicates only show when every file is read. Bytes, shards and seconds are estimates.

        - `images`: The number of images that would be converted.
        - `splits`: For each split's name, its `count` of images and its `class_counts`.
        - `shards`: A list with an entry for each split and image size. An entry has the `split`,
          the `size`, the number of `shards` and their total `bytes`.
        - `bytes_in`, `bytes_out`: The size of the source images, and the size of all shards.
        - `seconds`: How long the conversion would take on this machine.
        - `changes`: The counts of images that would be `added`, `removed`, `changed` and so on, as
          in the result of `diff`. It is None without a `base`.
        - `warnings`: The texts of the warnings about the input and the options.
        - `layouts`: For each input, the flags that would state its detected layout.
        - `would_fail`: Whether `convert` is expected to fail. The warnings say why.

    Raises:
        ShardwrightError: If an option is invalid, or the input cannot be read or has no images.

    Example:
        >>> from beam_pipeline import plan
        >>> estimate = plan("photos", image_size=32, splits="train:0.8,validation:0.2")
        >>> estimate.splits["validation"].class_counts
        {'cats': 2, 'dogs': 1}
        >>> estimate.would_fail
        False
    """
    with (
        open_request(input, output, beam_args, options, "plan") as request,
        tempfile.TemporaryDirectory(prefix="shardwright-") as unpack_folder,
    ):
        start_time = time.monotonic()
        last_commit = commits.last(request.config.output)
        has_commit = last_commit is not None
        # A preview unpacks only a few images of each container. If that leaves the sampler with
        # nothing to draw from, the input is read again in full.
        may_preview = not last_commit and not _needs_every_image(request.config)
        for is_preview in (may_preview, False):
            config = request.config.for_plan(unpack_folder, is_preview)
            decision, forecast, difference = read_metadata(config, request.beam, has_commit)
            if decision.measures.sampler.can_draw:
                break
        planned = estimate(config, decision, forecast, time.monotonic() - start_time)
        add_warnings(planned, decision, last_commit, difference)
        return planned


def _needs_every_image(config: Config) -> bool:
    """Returns whether the options rule out a preview.

    Comparing with a data set takes every image. So does pairing the sampled images with their
    masks, or choosing the value range that the real run would choose. A --reader may open any
    image.
    """
    return bool(config.base or config.class_masks or config.reader or config.value_range == "auto")
