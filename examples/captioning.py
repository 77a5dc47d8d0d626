"""Trains a caption model on a feature set, and captions the images that it has not seen.

    shardwright convert coco records --include captions --fit stretch --image_size 299
    shardwright features --data records --output features --backbone inception_v3
    python examples/captioning.py features --output captions.json

A GRU reads the words so far, and attends to the positions of the image's feature map.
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

# The special tokens, which come first in the vocabulary.
PAD = 0
UNKNOWN = 1
START = 2
END = 3
# The vocabulary holds this many of the most frequent words.
MAX_WORDS = 5000
# The most tokens in a caption, after its START.
MAX_LENGTH = 20
# The width of the embeddings and of the hidden layers.
WIDTH = 256
ATTENTION_HEADS = 4


def split_words(caption: str) -> list[str]:
    """Returns the words of a caption, in lower case and without punctuation."""
    return re.findall(r"[\w']+", caption.lower())


def build_vocabulary(folder: str) -> list[str]:
    """Returns the special tokens, and then the most frequent words of the training captions."""
    records = beam_pipeline.open_dataset(folder, "train", fields=["captions"])
    counts = Counter()
    for record in records:
        counts.update(split_words(" ".join(record["captions"])))
    frequent_words = [word for word, _ in counts.most_common(MAX_WORDS)]
    return ["<pad>", "<unknown>", "<start>", "<end>", *frequent_words]


def training_batches(batches: Iterator[dict], vocabulary: list[str]) -> Iterator[tuple]:
    """Yields (inputs, targets, weights) for Keras, with one random caption of each image.

    The inputs are the features and the caption's tokens. Each token's target is the token that
    follows it. Padding has the weight 0.
    """
    token_by_word = {word: token for token, word in enumerate(vocabulary)}
    rng = np.random.default_rng(0)
    for batch in batches:
        tokens = np.full((len(batch["features"]), MAX_LENGTH + 1), PAD, "int32")
        for row, padded_captions in zip(tokens, batch["captions"], strict=True):
            captions = [caption for caption in padded_captions if caption]
            if not captions:
                continue
            words = split_words(rng.choice(captions))
            word_tokens = [token_by_word.get(word, UNKNOWN) for word in words]
            sentence = [START, *word_tokens, END][: MAX_LENGTH + 1]
            row[: len(sentence)] = sentence
        inputs = (batch["features"], tokens[:, :-1])
        next_tokens = tokens[:, 1:]
        weights = (next_tokens != PAD).astype("float32")
        yield inputs, next_tokens, weights


def build_model(example: np.ndarray, vocabulary_size: int) -> keras.Model:
    """Returns a model from features and tokens to the logits of the token that follows each.

    `example` is one image's features, which give the shape and the dtype of the input.
    """
    features = keras.Input(example.shape, dtype=example.dtype.name)
    tokens = keras.Input((MAX_LENGTH,), dtype="int32")

    # Each position of the feature map becomes one vector.
    positions = layers.Reshape((-1, example.shape[-1]))(features)
    positions = layers.LayerNormalization()(positions)
    positions = layers.Dropout(0.2)(layers.Dense(WIDTH, activation="relu")(positions))
    whole_image = layers.GlobalAveragePooling1D()(positions)
    first_state = layers.Dense(WIDTH, activation="tanh")(whole_image)

    embedded = layers.Embedding(vocabulary_size, WIDTH)(tokens)
    states = layers.GRU(WIDTH, return_sequences=True)(embedded, initial_state=first_state)
    attention = layers.MultiHeadAttention(ATTENTION_HEADS, WIDTH // ATTENTION_HEADS)
    attended = attention(states, positions)
    mixed = layers.LayerNormalization()(states + attended)
    mixed = layers.Dropout(0.2)(mixed)
    logits = layers.Dense(vocabulary_size)(mixed)
    return keras.Model([features, tokens], logits)


def generate_captions(model: keras.Model, features: np.ndarray, vocabulary: list[str]) -> list[str]:
    """Returns a caption for each image's features, taking the likeliest word at each step."""
    tokens = np.full((len(features), MAX_LENGTH + 1), START, "int32")
    for step in range(MAX_LENGTH):
        logits = model.predict_on_batch((features, tokens[:, :-1]))[:, step]
        # The tokens before END are never chosen.
        tokens[:, step + 1] = END + logits[:, END:].argmax(axis=1)
    captions = []
    for sentence in tokens[:, 1:].tolist():
        if END in sentence:
            sentence = sentence[: sentence.index(END)]
        captions.append(" ".join(vocabulary[token] for token in sentence))
    return captions


def main() -> None:
    """Trains the model, writes a caption for each image of the split, and prints the first few."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", help="the --output of `shardwright features`")
    parser.add_argument("--split", default="validation", help="the split to caption")
    parser.add_argument(
        "--output", default="captions.json", help="the file to write, in COCO's result format"
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=32)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    train = beam_pipeline.open_dataset(options.features, "train", fields=["features", "captions"])
    held_out = beam_pipeline.open_dataset(
        options.features, options.split, fields=["features", "source_id", "id"]
    )
    vocabulary = build_vocabulary(options.features)
    batches = train.batches(options.batch_size)
    model = build_model(train[0]["features"], len(vocabulary))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(
        training_batches(batches, vocabulary),
        epochs=options.epochs,
        steps_per_epoch=batches.steps_per_epoch,
        shuffle=False,
        verbose=2,
    )

    results = []
    for batch in held_out.batches(options.batch_size, training=False, pad=True):
        captions = generate_captions(model, batch["features"], vocabulary)
        for row in np.flatnonzero(batch["valid"]):
            image = {"image_id": int(batch["source_id"][row]), "file_name": batch["id"][row]}
            results.append(image | {"caption": captions[row]})
    Path(options.output).write_text(json.dumps(results, indent=1))
    for result in results[:5]:
        print(f"{result['file_name']}: {result['caption']}")


if __name__ == "__main__":
    main()
