"""ResNet-18's embeddings without Shardwright.

resnet.py bare BATCHES         prints the images a second on a batch that is ready in memory
resnet.py ray SOURCE TARGET    Ray Data's map_batches, from image files to Parquet
"""

import os
import sys
import time

import numpy as np

BATCH_SIZE = 16


class Embed:
    def __init__(self):
        os.environ["KERAS_BACKEND"] = "jax"
        # Shardwright does not pay for this import either.
        sys.modules["tensorflow"] = None
        import jax
        import keras_hub

        model = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
        self._weights = [
            [variable.value for variable in variables]
            for variables in (model.trainable_variables, model.non_trainable_variables)
        ]

        def embed(weights, images):
            scaled = (images / 255 - np.array([0.485, 0.456, 0.406])) / np.array(
                [0.229, 0.224, 0.225]
            )
            return model.stateless_call(*weights, scaled)[0].mean(axis=(1, 2))

        self._embed = jax.jit(embed)

    def __call__(self, batch):
        count = len(batch["image"])
        images = np.pad(batch["image"], [(0, BATCH_SIZE - count), (0, 0), (0, 0), (0, 0)])
        embeddings = np.asarray(self._embed(self._weights, images))
        return {"path": batch["path"], "embedding": embeddings[:count]}


def bare(batches):
    embed = Embed()
    images = np.random.default_rng(0).integers(0, 256, (BATCH_SIZE, 224, 224, 3), np.uint8)
    batch = {"image": images, "path": None}
    embed(batch)
    started, cpu_started = time.perf_counter(), time.process_time()
    for _ in range(batches):
        embed(batch)
    count = batches * BATCH_SIZE
    print(count / (time.perf_counter() - started), count / (time.process_time() - cpu_started))


def with_ray(source, target):
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    images = ray.data.read_images(source, mode="RGB", include_paths=True)
    # One actor, whose model uses all cores. It reserves only one, so that reading can go on.
    images.map_batches(
        Embed, batch_size=BATCH_SIZE, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=1)
    ).write_parquet(target)


if __name__ == "__main__":
    if sys.argv[1] == "bare":
        bare(int(sys.argv[2]))
    else:
        with_ray(*sys.argv[2:])
