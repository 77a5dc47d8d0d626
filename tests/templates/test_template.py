"""metadata.json, the launcher, and what the Dockerfile installs."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import beam_pipeline
from beam_pipeline.cli import launch
from tests.support import cloud, staged_graph
from tests.support.buckets import Bucket
from tests.support.images import draw_folders, encoded, photo, write

TEMPLATES = cloud.CHECKOUT / "templates"
METADATA = (TEMPLATES / "metadata.json").read_text()
PARAMETERS = {parameter["name"]: parameter for parameter in json.loads(METADATA)["parameters"]}
DOCKERFILE = (TEMPLATES / "Dockerfile").read_text().replace("\\\n", "")
IMAGE = "example.test/images/shardwright:1"


def service_flags(bucket):
    """Returns the flags that the service passes, and two flags that keep Beam on loopback."""
    return [
        "--runner=DataflowRunner",
        "--project=my-project",
        "--region=europe-west4",
        "--job_name=from-the-service",
        f"--template_location={bucket.url}/staging/template_launches/1/job_object",
        f"--staging_location={bucket.url}/staging",
        f"--temp_location={bucket.url}/temp",
        "--service_account_email=workers@my-project.example.test",
        '--labels={"goog-dataflow-provided-template-type":"flex"}',
        "--a_flag_of_next_year=1",
        "--no_auth=true",
        "--dataflow_endpoint=http://localhost:9",
        f"--input={bucket.url}/photos",
        f"--output={bucket.url}/records",
    ]


def launched(bucket):
    """Returns the job that the launcher left for the service, and the graph that the job names."""
    job = json.loads(bucket.get("staging/template_launches/1/job_object"))
    graph = job["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"]
    return job, bucket.get(graph.removeprefix(f"{bucket.url}/"))


def assert_same_as_a_local_run(bucket, photos, tmp_path):
    beam_pipeline.convert(photos, tmp_path / "local", **cloud.OPTIONS)
    remote = bucket.download("records", tmp_path / "remote")
    assert cloud.shard_bytes(remote) == cloud.shard_bytes(tmp_path / "local")


def test_metadata_is_up_to_date():
    fresh = runpy.run_path(str(TEMPLATES / "make_metadata.py"))["metadata"]()

    assert json.loads(METADATA) == fresh, "run: python templates/make_metadata.py"


def test_googles_own_model_accepts_the_metadata():
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    parameters = TemplateMetadata.from_json(METADATA).parameters

    assert {each.name for each in parameters if not each.is_optional} == {"input", "output"}
    assert {each.name for each in parameters} >= beam_pipeline.Config.flags().keys() - {"workers"}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("input", "gs://bucket/my photos", "/home/me/photos"),
        ("fit", "crop", "cropped"),
        ("channels", "4", "2"),
        ("overwrite", "true", "truest"),
        ("seed", "-3", "0.5"),
    ],
)
def test_patterns_mean_what_they_should_as_posix(name, good, bad):
    (pattern,) = PARAMETERS[name]["regexes"]

    assert cloud.run("grep", "-E", pattern, input=f"{good}\n{bad}\n").stdout == f"{good}\n"


def test_no_pattern_refuses_a_default_or_a_list():
    fields = beam_pipeline.Config.flags().items()
    values = {name: field.default for name, field in fields if not field.is_required()}
    values |= cloud.OPTIONS | {"include": "labels+masks"}

    for name in values.keys() & PARAMETERS.keys():
        for pattern in PARAMETERS[name].get("regexes", []) if values[name] is not None else []:
            assert re.search(pattern, str(values[name]).lower()), name


def with_the_documented_roles(request):
    """Returns 403 for a request that the documented roles of the workers' account do not allow.

    They are objectViewer on `source`, objectUser on `bucket`, and in the service's own bucket only
    what roles/dataflow.worker has.
    """
    allowed = {
        "source": {"list", "stat", "read"},
        "dataflow-staging": {"get bucket", "stat", "read", "start upload", "write"},
    }
    return None if request.action in allowed.get(request.bucket, [request.action]) else 403


@pytest.mark.slow
def test_a_launch_with_the_documented_roles(fake_gcs, fake_bucket, tmp_path, monkeypatch):
    """The input is requester-pays, and the worker a new process that has only the job's options."""
    photos = cloud.draw_photos(tmp_path / "photos")
    source, staging = Bucket("source").upload(photos, "photos"), Bucket("dataflow-staging")
    fake_gcs.fault, fake_gcs.payers["source"] = with_the_documented_roles, set()
    flags = [*service_flags(staging)[:-2], f"--input={source}", "--output=gs://bucket/records"]
    flags += [*cloud.FLAGS, "--limit=", "--index=false", "--max_num_workers=3", "--machine_type="]

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
        patch.setenv("SHARDWRIGHT_IMAGE", IMAGE)
        patch.setenv("SHARDWRIGHT_BILLING_PROJECT", "")
        patch.setattr(sys, "argv", ["launcher.py", *flags, "--billing_project=payer"])
        runpy.run_path(str(TEMPLATES / "launcher.py"), run_name="__main__")

    assert fake_bucket.names() == []
    job, graph = launched(staging)
    (pool,) = job["environment"]["workerPools"]
    assert (job["name"], pool["workerHarnessContainerImage"]) == ("from-the-service", IMAGE)
    assert (pool["machineType"], pool["autoscalingSettings"]["maxNumWorkers"]) == (
        "n2d-standard-4",
        3,
    )
    files = write(tmp_path / "graph", graph), write(tmp_path / "job", json.dumps(job).encode())
    cloud.run(sys.executable, "-m", staged_graph.__name__, *files, cwd=cloud.CHECKOUT)
    assert fake_gcs.payers["source"] == {"payer"}
    assert_same_as_a_local_run(fake_bucket, photos, tmp_path)


def test_workers_that_cannot_delete_their_work_files_get_no_job(fake_gcs, fake_bucket, caplog):
    fake_bucket.put("photos/cats/1.jpg", b"")
    fake_gcs.fault = lambda request: 403 if request.action == "delete" else None

    assert launch.main(service_flags(fake_bucket)) == 1
    assert "Cannot delete gs://bucket/records/_work" in caplog.text
    assert "roles/storage.objectUser" in caplog.text and "--preflight" not in caplog.text


@pytest.mark.slow
def test_the_template_updates_in_place(fake_bucket, tmp_path):
    fake_bucket.upload(draw_folders(tmp_path / "photos", {"b": 4, "c": 4}), "photos")
    beam_pipeline.convert(f"{fake_bucket.url}/photos", folder := f"{fake_bucket.url}/records")
    fake_bucket.put("photos/a/new.jpg", encoded(photo(99)))

    assert launch.main([*service_flags(fake_bucket), f"--base={folder}", "--append=true"]) == 0
    staged_graph.run(launched(fake_bucket)[1])

    stats = json.loads(fake_bucket.get("records/stats.json"))
    assert (stats["classes"], stats["changes"]["added"]) == (["b", "c", "a"], 1)


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [("--image_size=big", 2, "--image_size cannot be 'big'"), ("--seed=1", 1, "There is nothing")],
)
def test_the_launcher_refuses_what_cannot_work(fake_bucket, caplog, flag, status, message):
    assert launch.main([*service_flags(fake_bucket), flag]) == status
    assert message in caplog.text
    assert fake_bucket.names() == []


def test_the_image_has_the_locked_beam():
    locked = (cloud.CHECKOUT / "requirements/constraints.txt").read_text()
    (version,) = re.findall(r"^FROM apache/beam_python3.11_sdk:(.+)", DOCKERFILE, re.MULTILINE)

    assert f"apache-beam=={version}\n" in locked


def follow_dockerfile(root, programs):
    """Does each COPY from the checkout and each RUN, below `root`. Returns the ENV."""
    folder, variables = root, {}
    for word, _, rest in (line.partition(" ") for line in DOCKERFILE.splitlines()):
        if word == "WORKDIR":
            folder = root / rest.lstrip("/")
            folder.mkdir(parents=True)
        elif word == "COPY" and not rest.startswith("--from"):
            *sources, target = shlex.split(rest)
            for source in (cloud.CHECKOUT / name for name in sources):
                if source.is_dir():
                    shutil.copytree(source, folder / target)
                else:
                    (folder / target).mkdir(exist_ok=True)
                    shutil.copy(source, folder / target)
        elif word == "RUN":
            cloud.run("bash", "-ec", f". {programs}/activate; {rest}", cwd=folder)
        elif word == "ENV":
            name, _, value = rest.partition("=")
            variables[name] = value.replace("${IMAGE}", IMAGE)
    return variables


@pytest.mark.slow
def test_from_the_dockerfile_to_shards(emulator_bucket, tmp_path):
    """The image's venv launches. A second, with only the wheel that was staged, runs the graph."""
    photos = cloud.draw_photos(tmp_path / "photos")
    emulator_bucket.upload(photos, "photos")
    # What the base image brings.
    image = cloud.new_venv(tmp_path / "image", "pip", "apache-beam[gcp]")
    variables = follow_dockerfile(tmp_path / "root", image)
    cloud.run(image / "pip", "check")
    assert list(image.parent.glob("lib/*/site-packages/beam_pipeline/__pycache__/errors.*.pyc"))
    launcher = tmp_path / "root" / variables["FLEX_TEMPLATE_PYTHON_PY_FILE"].lstrip("/")
    command = [image / "python", launcher, *service_flags(emulator_bucket), *cloud.FLAGS]

    cloud.run(*command, cwd=tmp_path, env=variables)
    job, _ = launched(emulator_bucket)
    assert job["environment"]["workerPools"][0]["workerHarnessContainerImage"] == IMAGE

    # With no image, an installed package, far from its checkout, must make its own wheel.
    cloud.run(*command, cwd=tmp_path)
    (name,) = [name for name in emulator_bucket.names("staging/") if name.endswith(".whl")]
    wheel, graph = tmp_path / Path(name).name, tmp_path / "pipeline.pb"
    wheel.write_bytes(emulator_bucket.get(name))
    graph.write_bytes(launched(emulator_bucket)[1])
    worker = cloud.new_venv(tmp_path / "worker", wheel)
    assert not list(worker.parent.glob("lib/*/site-packages/tensorflow*"))

    done = cloud.run(worker / "python", "-I", staged_graph.__file__, graph, cwd=tmp_path)

    assert done.stdout.startswith(str(worker.parent))
    assert_same_as_a_local_run(emulator_bucket, photos, tmp_path)
