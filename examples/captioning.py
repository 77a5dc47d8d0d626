"""Trains a caption model on a feature set, and captions the images that it has not seen.

    shardwright convert coco records --include captions --fit stretch --image_size 299
    shardwright features --data records --output features --backbone inception_v3
    python examples/captioning.py features --output captions.json

A GRU reads the words so far, and attends to the places of the image's feature map.
"""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from keras import layers

import beam_pipeline

PAD, UNKNOWN, START, END = range(4)
MOST_WORDS, LONGEST, WIDTH = 5000, 20, 256


def words_of(caption: str) -> list[str]:
    return re.findall(r"[\w']+", caption.lower())


def vocabulary_of(folder: str) -> list[str]:
    records = beam_pipeline.open_dataset(folder, "train", fields=["captions"])
    counts = Counter(word for each in records for word in words_of(" ".join(each["captions"])))
    return ["<pad>", "<unknown>", "<start>", "<end>", *dict(counts.most_common(MOST_WORDS))]


def examples(batches: Iterator[dict], vocabulary: list[str]) -> Iterator[tuple]:
    """One of each image's captions: its words, the word after each, and which of those count."""
    numbers, rng = {word: n for n, word in enumerate(vocabulary)}, np.random.default_rng(0)
    for batch in batches:
        tokens = np.full((len(batch["features"]), LONGEST + 1), PAD, "int32")
        for row, captions in zip(tokens, batch["captions"], strict=True):
            if given := [caption for caption in captions if caption]:
                words = [numbers.get(word, UNKNOWN) for word in words_of(rng.choice(given))]
                sentence = [START, *words, END][: LONGEST + 1]
                row[: len(sentence)] = sentence
        following = tokens[:, 1:]
        yield (batch["features"], tokens[:, :-1]), following, (following != PAD).astype("float32")


def caption_model(example: np.ndarray, words: int) -> keras.Model:
    features = keras.Input(example.shape, dtype=example.dtype.name)
    tokens = keras.Input((LONGEST,), dtype="int32")
    places = layers.LayerNormalization()(layers.Reshape((-1, example.shape[-1]))(features))
    places = layers.Dropout(0.2)(layers.Dense(WIDTH, activation="relu")(places))
    first_state = layers.Dense(WIDTH, activation="tanh")(layers.GlobalAveragePooling1D()(places))
    embedded = layers.Embedding(words, WIDTH)(tokens)
    states = layers.GRU(WIDTH, return_sequences=True)(embedded, initial_state=first_state)
    seen = layers.MultiHeadAttention(4, WIDTH // 4)(states, places)
    mixed = layers.Dropout(0.2)(layers.LayerNormalization()(states + seen))
    return keras.Model([features, tokens], layers.Dense(words)(mixed))


def captions_for(model: keras.Model, features: np.ndarray, vocabulary: list[str]) -> list[str]:
    """Takes the likeliest word at each step."""
    tokens = np.full((len(features), LONGEST + 1), START, "int32")
    for step in range(LONGEST):
        logits = model.predict_on_batch((features, tokens[:, :-1]))[:, step]
        tokens[:, step + 1] = END + logits[:, END:].argmax(axis=1)
    sentences = (row[1 : [*row, END].index(END)] for row in tokens)
    return [" ".join(vocabulary[number] for number in sentence) for sentence in sentences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", help="the --output of `shardwright features`")
    parser.add_argument("--split", default="validation", help="the images to caption")
    parser.add_argument("--output", default="captions.json", help="gets COCO's result format")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=32)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    train = beam_pipeline.open_dataset(options.features, "train", fields=["features", "captions"])
    held_out = beam_pipeline.open_dataset(
        options.features, options.split, fields=["features", "source_id"]
    )
    vocabulary, batches = vocabulary_of(options.features), train.batches(options.batch_size)
    model = caption_model(train[0]["features"], len(vocabulary))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    schedule = {"epochs": options.epochs, "steps_per_epoch": batches.steps_per_epoch}
    model.fit(examples(batches, vocabulary), **schedule, shuffle=False, verbose=2)

    results = []
    for batch in held_out.batches(options.batch_size, training=False, pad=True):
        captions = captions_for(model, batch["features"], vocabulary)
        for row in np.flatnonzero(batch["valid"]):
            image = {"image_id": int(batch["source_id"][row]), "file_name": batch["id"][row]}
            results.append(image | {"caption": captions[row]})
    Path(options.output).write_text(json.dumps(results, indent=1))
    for each in results[:5]:
        print(f"{each['file_name']}: {each['caption']}")


if __name__ == "__main__":
    main()
