"""`attach` and `features` on Prism, as a Dataflow job, from the template, and without Beam."""

# The fixtures of other modules are imported, and then named as arguments.
# ruff: noqa: F811

import io
import json
import runpy
import shutil
import sys
import zipfile
from importlib import metadata

import numpy as np
import pytest

import beam_pipeline
from beam_pipeline.cli import launch
from beam_pipeline.computing import stage
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.training import embeddings
from tests.pipeline.test_dataflow import beam_flags, service, staged  # noqa: F401
from tests.pipeline.test_engines import ON_PRISM, cluster, network  # noqa: F401
from tests.support import cloud, engines, staged_graph
from tests.support.attached import stored_values
from tests.support.backbones import save_backbone
from tests.support.fake_dataflow import JOB_ID, Moment
from tests.support.images import draw_folders, write
from tests.support.records import by_name, pixels, published, read_records
from tests.templates.test_template import IMAGE, TEMPLATES, launched, service_flags

# `Total` fails if two threads are in it at once, and notes each time that it is created.
CODE = """
import threading, time

class Total:
    def __init__(self):
        self.lock = threading.Lock()
        with open(LOG, "a") as file:
            file.write("created\\n")

    def __call__(self, batch):
        assert self.lock.acquire(blocking=False)
        time.sleep(0.02)
        self.lock.release()
        return {"total": batch["image"].sum(axis=(1, 2, 3))}

def fail(batch):
    raise ValueError("no good")
"""
# The command on a machine that has installed base.txt and train.txt, and not convert.txt.
WITHOUT_THE_CONVERTER = """
import sys
from importlib.machinery import PathFinder
absent = {"apache_beam", "chardet", "defusedxml", "isal", "loky", "msgspec"}
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in absent else find(name, *more)
from beam_pipeline.cli import main
print([main(command.split()) for command in sys.argv[1:]], "tensorflow" in sys.modules)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """More images than two tasks take, as PNGs, whose pixels every decoder agrees on."""
    folder = tmp_path_factory.mktemp("runners")
    draw_folders(folder / "photos", {"train/a": 150, "train/b": 120, "val/a": 5}, size=(8, 8))
    beam_pipeline.convert(folder / "photos", folder / "data", image_format="png", workers=1)
    return folder / "data"


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def code(tmp_path):
    return write(tmp_path / "code.py", f"LOG = {str(tmp_path / 'log')!r}\n{CODE}".encode())


@pytest.fixture
def backbone(tmp_path):
    """Gives a backbone's file, and a function that checks the embeddings of a data set."""
    kernel = save_backbone(tmp_path / "backbone.keras")

    def check(folder):
        found = stored_values(folder, "embedding")
        for name, image in images_of(folder).items():
            expected = image[::4, ::4].mean((0, 1)) / 255 @ kernel
            np.testing.assert_allclose(found[name], expected, atol=1e-5)

    return tmp_path / "backbone.keras", check


def images_of(folder):
    return {name: pixels(record) for name, record in by_name(read_records(folder)).items()}


def assert_totals(folder):
    expected = {name: int(image.sum()) for name, image in images_of(folder).items()}
    assert stored_values(folder, "total") == expected
    assert not list(folder.glob("_work/**/*.*"))


@pytest.mark.slow
def test_a_backbone_is_known_by_its_weights_and_not_by_its_path(cli, data, backbone, monkeypatch):
    path, check = backbone
    monkeypatch.chdir(path.parent)
    command = ["attach", data, "--pixel_range=0..1", "--image_size=8", "--backbone"]
    assert "float32[6]" in cli(*command, path.name).stdout
    check(data)
    copy = shutil.copy(path, "copy.keras")
    assert "up to date" in cli(*command, copy).stdout

    before = np.array(stored_values(data, "embedding")["val/a/000.jpg"])
    save_backbone(copy, gain=2)
    assert "275 images" in cli(*command, copy).stdout
    np.testing.assert_allclose(stored_values(data, "embedding")["val/a/000.jpg"], 2 * before)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["in this process", "in another process"])
def test_on_prism_the_tasks_share_one_model(network, request, data, code, where):
    flags = ON_PRISM if where == "in this process" else request.getfixturevalue("cluster")
    done = network.run(*engines.COMMAND, "attach", data, f"--function={code}:Total", *flags)

    assert done.returncode == 0, done.stderr
    assert_totals(data)
    assert code.with_name("log").read_text() == "created\n"
    assert "Progress: 275 of 275" in done.stdout and "values for 275 images" in done.stdout


@pytest.mark.slow
def test_on_prism_a_failure_names_the_users_line(network, data, code):
    done = network.run(*engines.COMMAND, "attach", data, f"--function={code}:fail", *ON_PRISM)

    assert done.returncode == 1
    assert 'raise ValueError("no good")' in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_dataflow_job(cli, service, beam_flags, fake_bucket, data, code, tmp_path):
    folder = fake_bucket.upload(data, "data")
    service.on_create = lambda _: staged_graph.run(staged(fake_bucket, "pipeline.pb"))
    service.script = [Moment("DONE", counters=[("images_published", 275)])]
    flags = [f"--{name}={value}" for name, value in beam_flags.items()]

    done = cli("attach", folder, "--function", f"{code}:Total", *flags)

    assert "values for 275 images" in done.stdout, done.stderr
    assert_totals(fake_bucket.download("data", tmp_path / "copy"))
    assert "keras" not in requirements_of(fake_bucket)
    assert "no_use_multiple_sdk_containers" not in json.dumps(service.posts[0][1])


def requirements_of(bucket):
    wheel = zipfile.ZipFile(io.BytesIO(staged(bucket, ".whl")))
    return wheel.read(f"shardwright-{beam_pipeline.__version__}.dist-info/METADATA").decode()


@pytest.mark.slow
def test_features_as_a_job_equal_a_local_run(
    cli, service, beam_flags, fake_bucket, data, backbone, tmp_path, monkeypatch
):
    path, _ = backbone
    fake_bucket.put("backbone.keras", path.read_bytes())
    flags = [f"--data={fake_bucket.upload(data, 'data')}", "--pixel_range=0..1", "--num_shards=3"]
    remote = [*(f"--{k}={v}" for k, v in beam_flags.items()), "--output=gs://bucket/out"]
    refused = cli("features", *flags, *remote, "--backbone", path)
    assert "cannot reach" in refused.stderr and not service.posts

    flags += ["--image_size=8"]
    flags += ["--backbone=gs://bucket/backbone.keras", "--where=id NOT LIKE '%7.jpg'"]
    assert cli("features", *flags, *remote, "--wait=false").stdout == f"{JOB_ID}\n"
    staged_graph.run(staged(fake_bucket, "pipeline.pb"))

    monkeypatch.setattr(stage, "_FEWEST_RECORDS_IN_A_TASK", 1000)
    assert cli("features", *flags, "--output", tmp_path / "local").returncode == 0
    copy = fake_bucket.download("out", tmp_path / "copy")
    assert published(copy) == published(tmp_path / "local")
    assert f"Requires-Dist: keras=={metadata.version('keras')}\n" in requirements_of(fake_bucket)
    assert "no_use_multiple_sdk_containers" in json.dumps(service.posts[0][1])


@pytest.mark.slow
def test_a_worker_with_other_weights_writes_nothing(data, backbone):
    path, _ = backbone
    options = AttachOptions(folder=data, backbone=str(path), pixel_range="0..1")
    model = embeddings.shared_backbone("attach", options, "embedding")
    work = embeddings.plan(options, model)
    model.release()
    save_backbone(path, gain=2)

    with pytest.raises(beam_pipeline.ShardwrightError, match="weights_sha256"):
        stage.run_without_beam(work, print)
    assert not (data / "attached.json").exists()


def test_the_templates_metadata():
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    text = (TEMPLATES / "attach_metadata.json").read_text()
    fresh = runpy.run_path(str(TEMPLATES / "make_metadata.py"))["attach_metadata"]()
    assert json.loads(text) == fresh, "run: python templates/make_metadata.py"
    parameters = TemplateMetadata.from_json(text).parameters
    assert [each.name for each in parameters if not each.is_optional] == ["folder"]


@pytest.mark.slow
def test_from_the_template_to_embeddings(fake_bucket, data, backbone, tmp_path, monkeypatch):
    """The worker is a new process that has only the job's options."""
    path, check = backbone
    fake_bucket.put("backbone.keras", path.read_bytes())
    flags = [*service_flags(fake_bucket)[:-2], f"--folder={fake_bucket.upload(data, 'data')}"]
    flags += ["--backbone=gs://bucket/backbone.keras", "--pixel_range=0..1", "--function="]
    flags += ["--image_size=8"]
    monkeypatch.setenv("SHARDWRIGHT_IMAGE", IMAGE)
    with monkeypatch.context() as patch:
        patch.setattr(launch, "is_installed", lambda name: name != "keras")
        assert launch.main(flags) == 2

    assert launch.main(flags) == 0
    job, graph = launched(fake_bucket)
    assert job["environment"]["workerPools"][0]["workerHarnessContainerImage"] == IMAGE
    files = write(tmp_path / "graph", graph), write(tmp_path / "job", json.dumps(job).encode())
    cloud.run(sys.executable, "-m", staged_graph.__name__, *files, cwd=cloud.CHECKOUT)
    check(fake_bucket.download("data", tmp_path / "copy"))


@pytest.mark.slow
def test_a_training_machine_needs_no_beam(data, backbone, tmp_path):
    path, check = backbone
    flags = f"--backbone {path} --pixel_range=0..1 --image_size 8"
    commands = [
        f"features --data {data} --output {tmp_path}/out {flags}",
        f"attach {data} {flags}",
        f"attach {data} {flags} --runner PrismRunner",
    ]
    done = cloud.run(sys.executable, "-c", WITHOUT_THE_CONVERTER, *commands, cwd=cloud.CHECKOUT)

    assert done.stdout.endswith("[0, 0, 2] False\n"), done.stderr
    assert "requirements/convert.txt" in done.stderr
    assert len(read_records(tmp_path / "out")) == 275
    check(data)
