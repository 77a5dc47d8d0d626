"""Trains models on data sets, and reads data sets into tf.data, without Beam."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf

    from beam_pipeline.reading.source import Folders

__all__ = ["load"]


def load(
    folder: "Folders",
    split: str | Sequence[str] = "train",
    batch_size: int = 32,
    image_size: int | str | tuple[int, int] | None = None,
    **options: Any,
) -> "tf.data.Dataset":
    """Returns a `tf.data.Dataset` of batches from one or more splits of a converted data set.

    Training batches are shuffled and repeat without end. Evaluation batches give each record once,
    in order. They are the batches of `Records.batches`, with the same pixels. The first call
    imports TensorFlow and Keras, so set `KERAS_BACKEND` before it.

    Args:
        folder: The data set's folder, local or in a bucket. To mix several data sets, pass a list
            of folders, or a dict from each folder to its share of the training batches. A mix has
            the fields that all its data sets have, the image size of the first, and their classes
            joined by name.
        split: The name of a split, or a list of names. A slice, as in `"train[:10%]"` or
            `"train[1000:2000]"`, takes a random share that the data set's seed fixes.
        batch_size: The number of images in each of this host's batches.
        image_size: The size of the images, as `224`, `"320x240"` or `(width, height)`. Images are
            resized from the smallest stored size that covers it. The default is the first stored
            size. It is required if the stored images differ in size.
        **options: Any of the following keyword arguments.

            where (str): A SQL condition on the data set's columns, such as `"score > 5"`. Only the
                records for which it is true are read. docs/views.md has examples.
            training (bool): Whether to shuffle and repeat. If false, each host reads its part of
                the records once, in order. The default is true, unless `split` includes
                `validation` or `test`.
            fields (list of str): The fields to read. The default is those of `image` (or
                `features`), `label`, `target`, `boxes`, `box_labels`, `is_crowd`, `difficult`,
                `area`, `masks`, `class_mask`, `keypoints` and `captions` that the data set has.
                `id`, `source_id`, `source_size`, `scale`, `offset`, the manifest's columns and
                attached columns are read only on request. docs/reading.md gives their shapes.
            as_supervised (bool): Whether to give `(image, label)` tuples, as Keras takes them, in
                place of dicts. `fields` is then ignored, and unlabelled images are left out unless
                the data set is multi-label. A padded evaluation gives `(image, label, weight)`
                instead, in which padding and unlabelled images have the weight 0. A data set with
                a `target` gives that in place of the label. The default is false.
            augment (str, list or dict): Random changes to make, as in `"resized_crop,flip"` or
                `{"resized_crop": {"scale": (0.35, 1)}}`. docs/augmentation.md lists them. Boxes,
                masks and keypoints move with the image. `mixup` and `cutmix` make `label` a float32
                row of class shares. The default is none.
            channels (int): 1, 3 or 4. An alpha channel that is dropped is flattened on white. The
                default is the stored number of channels.
            fit (str): How an image of another shape is brought to `image_size`: `crop`, `pad` or
                `stretch`. The default is the converter's choice, but never `crop` for a data set
                with boxes or masks.
            crop_fraction (float): The share of each side to keep around the centre, such as 0.875
                for the usual evaluation crop. The default is 1.
            box_format (str): `xyxy`, `xywh`, `cxcywh` or `yxyx` for boxes in pixels, or one of them
                with `rel_` in front for fractions of the image's size. Keypoints get the same unit
                and the same order of x and y. The default is `rel_yxyx`.
            seed (int): The seed of the order and of the augmentation. The default is 0.
            host (int): The number of this host, from 0 to `hosts - 1`. The default is 0.
            hosts (int): The number of hosts that divide the records among them. The default is 1.
            start_step (int): The number of batches to skip without reading them. The batches that
                follow are exactly those of an uninterrupted run. Without `start_step`, each new
                iterator over training batches has a new order.
            balance (bool): Whether to draw each class equally often, and no unlabelled image. It
                is for training only. In a dict of data sets, each keeps its share and is balanced
                by itself. Each record is then read with a request of its own. The default is false.
            pad (bool): Whether to fill up the last batch of an evaluation, so that all hosts have
                the same shapes and number of steps. Dicts then have the field `valid`, which is
                false for the padding. Keras's `metrics=` ignore weights, so compile with
                `weighted_metrics=` for padded tuples. The default is true, except with
                `as_supervised` on one host.
            transform (callable): A function from one example's dict to a new dict, which runs
                after augmentation. With one argument, it gets tensors and runs in `Dataset.map`,
                and `start_step` does not restore its random numbers. With two, it gets numpy
                values and a seeded `numpy.random.Generator`, and resumes exactly. `load` then
                calls it once, to learn the shapes that it gives.
            workers (int): The number of processes that decode and augment. 0 uses threads only.
                The default suits the machine. It has no effect in the graph.
            in_graph (bool): Whether TensorFlow itself reads and decodes the shards, through a
                seeded shuffle buffer, with no calls to Python. That needs one data set of
                TFRecords. It rules out views, columns as fields, `start_step`, `balance`,
                `crop_fraction`, a transform of two arguments, and all augmentations but `flip`,
                `flip_vertical`, `turn`, `brightness` and `crop`. By default it is used for a remote
                TPU's workers. If no option rules it out, it is also the fallback, with a warning,
                for a bucket that has over 2 GB and no manifest, or for which only TensorFlow has
                credentials.

    Returns:
        A `tf.data.Dataset` whose elements are dicts of tensors by field name, or tuples with
        `as_supervised`. Their shapes are static, except for the length of an evaluation batch that
        is not padded. The data set has four more attributes:

        - `steps_per_epoch`: the number of batches in an epoch. It is the same on every host,
          except in an evaluation that is not padded.
        - `count`: the number of images in an epoch, on all hosts together.
        - `classes`: the class names, in the order of their labels.
        - `class_weights`: a dict from label to weight, with which all classes count equally.

    Raises:
        ShardwrightError: TensorFlow is not installed; an option has a wrong value, or conflicts
            with another; the folder is not a data set or cannot be read; a split or a field does
            not exist; an attached column lacks a needed value; or a shard is missing or cut short.
        TypeError: An option has an unknown name.
        tf.errors.OpError: A record is damaged. The iterator raises this error, not `load`.

    Example:
        `records` holds 15 images of cats and dogs, of 32x32 pixels.

        >>> from beam_pipeline.training import load
        >>> train = load("records", "train", batch_size=4, as_supervised=True, augment="flip,crop")
        >>> train.classes, train.count, train.steps_per_epoch
        (['cats', 'dogs'], 12, 3)
        >>> images, labels = next(iter(train))
        >>> images.numpy().shape, labels.numpy().shape
        ((4, 32, 32, 3), (4,))

        The three validation images do not fill a batch, so its last row is padding.

        >>> validation = load("records", "validation", batch_size=4)
        >>> [batch["valid"].tolist() for batch in validation.as_numpy_iterator()]
        [[True, True, True, False]]
    """
    from beam_pipeline.training import backend

    backend.require("load()", ["tensorflow"])
    # This import is late because TensorFlow imports Keras, which then settles on its backend.
    from beam_pipeline.training.data import tf_data

    return tf_data.load(folder, split, batch_size, image_size, **options)
