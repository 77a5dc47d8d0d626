"""build.sh and run.sh with the real gcloud, which is pointed at loopback."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
import yaml

from tests.support import cloud
from tests.support.fake_dataflow import JOB_ID, FakeDataflow

TEMPLATES = cloud.CHECKOUT / "templates"
TEMPLATE = "gs://bucket/shardwright.json"
IMAGE = "example.test/images/shardwright:1"


@pytest.fixture
def service():
    with FakeDataflow() as server:
        yield server


@pytest.fixture
def gcloud(tmp_path, service, fake_gcs):
    """The environment for a script. `builds submit` is only noted, with the files it is given."""
    path = f"{cloud.CHECKOUT}/.cache/gcloud/bin{os.pathsep}{os.environ['PATH']}"
    if not (real := shutil.which("gcloud", path=path)):
        pytest.skip("needs gcloud: run scripts/install_tools.sh")
    folder = shlex.quote(str(tmp_path))
    (tmp_path / "gcloud").write_text(
        "#!/bin/sh\n"
        f'[ "$1" = builds ] || exec {shlex.quote(real)} "$@"\n'
        f'cp -R "$3" {folder}/context && printf "%s\\n" "$@" > {folder}/build_arguments\n'
    )
    (tmp_path / "gcloud").chmod(0o755)
    return {
        "PATH": f"{tmp_path}{os.pathsep}{path}",
        "GCE_METADATA_ROOT": "127.0.0.1:9",
        "CLOUDSDK_CONFIG": str(tmp_path / "settings"),
        "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_DATAFLOW": f"{service.url}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{fake_gcs.url}/storage/v1/",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "metadata", "extra"),
    [([], "metadata.json", ""), (["--attach"], "attach_metadata.json", ",_EXTRA=train")],
)
def test_gcloud_accepts_the_template(gcloud, tmp_path, flags, metadata, extra):
    command = [TEMPLATES / "build.sh", *flags, "my-project", IMAGE, TEMPLATE, "--print-only"]

    done = cloud.run(*command, env=gcloud, cwd=tmp_path)
    # gcloud prints the JSON as a YAML string.
    template = json.loads(yaml.safe_load(done.stdout))

    assert (template["image"], template["sdkInfo"]["language"]) == (IMAGE, "PYTHON")
    ours = json.loads((TEMPLATES / metadata).read_text())["parameters"]
    for kept, given in zip(template["metadata"]["parameters"], ours, strict=True):
        assert {"isOptional": False} | kept == given
    arguments = (tmp_path / "build_arguments").read_text()
    assert f"_IMAGE={IMAGE}{extra}\n" in arguments
    assert "--gcs-source-staging-dir\ngs://bucket/build\n" in arguments
    (step,) = yaml.safe_load((TEMPLATES / "cloudbuild.yaml").read_text())["steps"]
    assert "--file=templates/Dockerfile" in step["args"]
    for line in (tmp_path / "context/templates/Dockerfile").read_text().splitlines():
        if line.startswith("COPY") and "--from" not in line:
            assert all((tmp_path / "context" / name).exists() for name in line.split()[1:-1])


@pytest.mark.slow
def test_parameters_arrive_intact(gcloud, service):
    parameters = {
        "input": "gs://bucket/my photos/a=b",
        "output": "gs://bucket/$HOME/`id`/*",
        "image_size": "192,512",
        "splits": "train:0.8,validation:0.2",
        "class_names": "a;b,c;~d,^猫^,'e\";",
    }
    pairs = [f"{name}={value}" for name, value in parameters.items()]
    flags = ["--project", "my-project", "--region", "europe-west4", "--max-workers=7"]

    done = cloud.run(TEMPLATES / "run.sh", TEMPLATE, *pairs, *flags, env=gcloud)

    ((path, request),) = service.posts
    assert path == "/v1b3/projects/my-project/locations/europe-west4/flexTemplates:launch"
    launch = request["launchParameter"]
    assert launch["parameters"] == parameters
    assert (launch["containerSpecGcsPath"], launch["environment"]["maxWorkers"]) == (TEMPLATE, 7)
    assert JOB_ID in done.stdout


@pytest.mark.parametrize("script", ["build.sh", "run.sh"])
def test_a_script_without_arguments_shows_its_usage(script):
    done = subprocess.run([TEMPLATES / script], capture_output=True, text=True)

    assert done.returncode == 2
    assert f"templates/{script} " in done.stderr
