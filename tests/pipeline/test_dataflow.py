"""The real DataflowRunner, against a mock of the service and a fake bucket."""

import io
import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata

import google.auth
import pytest
from apache_beam.options.pipeline_options import WorkerOptions
from google.auth.exceptions import DefaultCredentialsError

import beam_pipeline
from beam_pipeline.cli import launch
from beam_pipeline.pipeline import failures
from beam_pipeline.pipeline.dataflow import job, machines
from tests.support import cloud, staged_graph
from tests.support.fake_dataflow import ERROR, JOB_ID, WARNING, FakeDataflow, Moment
from tests.support.images import draw_folders, write
from tests.support.records import published
from tests.support.stops import way_with, ways_on

URL = f"https://console.cloud.google.com/dataflow/jobs/europe-west4/{JOB_ID}?project=my-project"
TRACEBACK = """\
Error message from worker: generic::unknown: Traceback (most recent call last):
  File "apache_beam/runners/common.py", line 1498, in apache_beam.runners.common.DoFnRunner.process
  File "/usr/local/lib/python3.11/site-packages/beam_pipeline/writing/commit.py", line 9, in begin
    raise error
{} [while running 'WriteDataset/Validate-ptransform-71']

passed through:
==>
    dist_proc/dax/workflow/worker/fnapi_service_impl.cc:1341
"""
GAVE_UP = "Workflow failed. Causes: S12:Gate failed., a work item was attempted 4 times."


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(job, "POLL_SECONDS", 0)
    with FakeDataflow() as server:
        yield server


@pytest.fixture
def beam_flags(service, fake_bucket):
    fake_bucket.put("photos/cats/first.txt", b"")
    return {
        "runner": "DataflowRunner",
        "project": "my-project",
        "region": "europe-west4",
        "temp_location": "gs://bucket/temp",
        "dataflow_endpoint": service.url,
        "no_auth": "true",
        # This experiment keeps Beam from running `pip freeze`.
        "experiments": "disable_logging_submission_environment",
    }


@pytest.fixture
def submit(cli, beam_flags):
    """Runs the command. A flag that is set to None is left out."""

    def run(*more, **changes):
        flags = {"input": "gs://bucket/photos", "output": "gs://bucket/records"}
        flags |= beam_flags | changes
        done = cli("convert", *(f"--{k}={v}" for k, v in flags.items() if v is not None), *more)
        assert "Traceback" not in done.stderr
        return done

    return run


def staged(bucket, name):
    (path,) = [path for path in bucket.names("temp/") if path.endswith(name)]
    return bucket.get(path)


def test_a_job_is_submitted_followed_and_summed_up(submit, service, fake_bucket, tmp_path):
    photos = cloud.draw_photos(tmp_path / "photos")
    fake_bucket.upload(photos, "photos")
    service.on_create = lambda job: staged_graph.run(staged(fake_bucket, "pipeline.pb"))
    service.script = [Moment("PENDING"), Moment("RUNNING"), Moment("DONE")]

    done = submit(*cloud.FLAGS, max_num_workers=7, machine_type="n2-highmem-2")

    assert done.returncode == 0, done.stderr
    assert f"{URL}\nThe job is pending.\nThe job is running.\n" in done.stderr
    assert "validation" in done.stdout
    ((path, job),) = service.posts
    assert path == "/v1b3/projects/my-project/locations/europe-west4/jobs"
    assert job["name"].startswith("shardwright-records-")
    assert job["environment"]["version"]["job_type"] == "FNAPI_BATCH"
    (pool,) = job["environment"]["workerPools"]
    assert pool["machineType"] == "n2-highmem-2"
    assert pool["autoscalingSettings"]["maxNumWorkers"] == 7
    assert len(json.dumps(job)) < 50_000
    beam_pipeline.convert(photos, tmp_path / "local", **cloud.OPTIONS)
    remote = fake_bucket.download("records", tmp_path / "remote")
    assert cloud.shard_bytes(remote) == cloud.shard_bytes(tmp_path / "local")
    assert not [name for name in fake_bucket.names() if "preflight" in name]


def test_the_running_code_is_staged_as_a_wheel(submit, service, fake_bucket):
    submit(wait="false")

    name = f"shardwright-{beam_pipeline.__version__}-py3-none-any.whl"
    (pool,) = service.posts[0][1]["environment"]["workerPools"]
    assert (pool["machineType"], pool["autoscalingSettings"]["maxNumWorkers"]) == (
        "n2d-standard-4",
        8,
    )
    assert {package["name"] for package in pool["packages"]} == {name, "extra_packages.txt"}
    wheel = zipfile.ZipFile(io.BytesIO(staged(fake_bucket, name)))
    source = "beam_pipeline/errors.py"
    assert wheel.read(source) == (cloud.CHECKOUT / source).read_bytes()
    (info,) = {name.partition("/")[0] for name in wheel.namelist()} - {"beam_pipeline"}
    needs = metadata.PathDistribution(zipfile.Path(wheel, f"{info}/")).requires
    assert f"pillow=={metadata.version('pillow')}" in needs
    assert f"apache-beam[gcp]=={metadata.version('apache-beam')}" in needs
    assert not [need for need in needs if need.startswith(("tensorflow", "keras", "jax"))]


@pytest.mark.parametrize(
    ("flags", "machine", "most"),
    [
        ("--machine_type=c3-standard-8-lssd", "c3-standard-8-lssd", 4),
        ("--worker_machine_type=n2-custom-64-65536", "n2-custom-64-65536", 1),
        ("--machine_type=e2-medium", "e2-medium", 8),
        ("--num_workers=20", "n2d-standard-4", 20),
        ("--autoscaling_algorithm=NONE", "n2d-standard-4", None),
        ("--dataflow_service_options=enable_prime", None, 8),
        ("--flexrs_goal=COST_OPTIMIZED", None, 8),
    ],
)
def test_the_default_workers_give_way_to_other_flags(flags, machine, most):
    options = WorkerOptions(flags.split())

    machines.set_defaults(options)

    assert (options.machine_type, options.max_num_workers) == (machine, most)


def test_an_image_takes_the_place_of_the_wheel(submit, service):
    submit(wait="false", sdk_container_image="example.test/shardwright:1")

    (pool,) = service.posts[0][1]["environment"]["workerPools"]
    assert pool["workerHarnessContainerImage"] == "example.test/shardwright:1"
    assert not pool.get("packages")


def test_a_pipeline_of_ones_own_ships_the_package_too(beam_flags, fake_bucket):
    import apache_beam as beam

    from beam_pipeline.pipeline.runners import beam_options

    config = beam_pipeline.Config(input="gs://bucket/photos", output="gs://bucket/records")
    options = beam_options([f"--{name}={value}" for name, value in beam_flags.items()])
    pipeline = beam.Pipeline(options=options)
    _ = pipeline | beam_pipeline.ReadSamples(config) | beam_pipeline.WriteDataset(config)
    pipeline.run()

    assert zipfile.is_zipfile(io.BytesIO(staged(fake_bucket, ".whl")))


@pytest.mark.parametrize("flag", ["--wait=false", "--no_wait_until_finish"])
def test_it_returns_at_once_on_request(submit, service, flag):
    done = submit(flag)

    assert (done.returncode, done.stdout, service.polls) == (0, f"{JOB_ID}\n", 0)
    assert URL in done.stderr


def test_neither_the_graph_nor_the_submission_grows_with_the_data(submit, fake_gcs, fake_bucket):
    def measure():
        fake_gcs.requests.clear()
        submit(wait="false")
        listings = sum(request.action == "list" for request in fake_gcs.requests)
        graph = staged(fake_bucket, "pipeline.pb")
        for name in fake_bucket.names("temp/"):
            fake_gcs.remove("bucket", name)
        return listings, len(staged_graph.parse(graph).components.transforms), len(graph)

    few = measure()
    for number in range(20_000):
        fake_gcs.put("bucket", f"photos/{number}.jpg", b"x")
    many = measure()

    assert many[:2] == few[:2]
    assert many[2] == pytest.approx(few[2], rel=0.01)


def test_a_dry_run_makes_no_request(submit, service, fake_gcs):
    fake_gcs.requests.clear()

    done = submit(dry_run="true", label_separator="/")

    assert (done.returncode, service.posts, fake_gcs.requests) == (0, [], [])


def test_progress_follows_the_counters(beam_flags, service):
    def running(done):
        return Moment("RUNNING", (("images_to_do", 900), ("images_done", done)))

    # A tentative counter falls when a worker is lost.
    service.script = [Moment("RUNNING"), *map(running, (0, 500, 400, 900)), Moment("CANCELLED")]
    flags, steps = [f"--{name}={value}" for name, value in beam_flags.items()], []
    paths = "gs://bucket/photos", "gs://bucket/records"
    with pytest.raises(beam_pipeline.ShardwrightError, match="The job was cancelled"):
        beam_pipeline.convert(*paths, beam_args=flags, progress=lambda *step: steps.append(step))
    assert steps == [(0, 900), (500, 900), (500, 900), (900, 900), (900, 900)]


def test_warnings_show_once_and_are_bounded(submit, service):
    quota = [(WARNING, "Quota 'CPUS' exceeded.")] * 3
    noise = [(WARNING, f"Worker {number} is slow.") for number in range(100)]
    service.script = [Moment("RUNNING", (), quota), Moment("RUNNING", (), noise), Moment("FAILED")]

    done = submit()

    assert done.stderr.count("Quota 'CPUS' exceeded.") == 1
    assert done.stderr.count("Dataflow says") == 10
    assert "Dataflow gave no reason" in done.stderr


@pytest.mark.parametrize(
    ("exception", "status", "printed"),
    [
        (
            "beam_pipeline.errors.DataError: 9 of 10 images were rejected.\nRaise --max_rejected.",
            1,
            "Error: 9 of 10 images were rejected.\nRaise --max_rejected.\n",
        ),
        ("beam_pipeline.errors.UsageError: No such column.", 2, "Error: No such column.\n"),
        ("MemoryError", 1, f"Error: The job failed: MemoryError\nThe workers' logs are at {URL}\n"),
        (
            "ModuleNotFoundError: No module named 'beam_pipeline'",
            1,
            "Install Shardwright in the --sdk_container_image, or drop that flag.\n",
        ),
    ],
)
def test_a_failed_job_prints_its_cause(submit, service, exception, status, printed):
    retried = [(ERROR, TRACEBACK.format("beam_pipeline.errors.StorageError: A blip."))] * 30
    last = [(ERROR, TRACEBACK.format(exception)), (ERROR, GAVE_UP)]
    service.script = [Moment("RUNNING", (), retried), Moment("FAILED", (), last)]

    done = submit()

    assert done.returncode == status
    assert done.stderr.endswith(printed)


def test_a_job_that_no_worker_ran_prints_the_services_reason(submit, service):
    service.script = [
        Moment("FAILED", (), [(ERROR, "The zone has no machines."), (ERROR, GAVE_UP)])
    ]

    assert "The job failed: The zone has no machines." in submit().stderr


def test_ctrl_c_says_how_to_stop_the_job(submit, service, monkeypatch):
    def interrupt(watch):
        raise KeyboardInterrupt

    monkeypatch.setattr(job.Watch, "_show_warnings", interrupt)
    service.script = [Moment("RUNNING")]

    done = submit()

    assert done.returncode == 130
    assert f"jobs cancel {JOB_ID} --project my-project --region europe-west4" in done.stderr


@pytest.mark.parametrize(
    ("resource", "status", "fix"),
    [
        ("jobs", 400, "Check --project, --region"),
        ("jobs", 403, "gcloud services enable dataflow.googleapis.com --project my-project"),
        ("jobs", 409, "is still running in my-project"),
        (JOB_ID, 403, "may still be running"),
    ],
)
def test_a_refusal_by_the_service_comes_with_its_fix(submit, service, resource, status, fix):
    service.refusals[resource] = status

    done = submit()

    assert done.returncode == 1
    assert fix in done.stderr


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({"input": "photos"}, 2, "photos is on this machine"),
        ({"output": "/tmp/records"}, 2, "--output /tmp/records is on this machine"),
        ({"class_names": "names.txt"}, 2, "names.txt is on this machine"),
        ({"image_root": "photos"}, 2, "photos is on this machine"),
        ({"temp_location": "temp"}, 2, "--temp_location temp is on this machine"),
        ({"temp_location": None}, 2, "Add --temp_location"),
        ({"temp_location": "gs://bucket"}, 2, "Name a folder: gs://bucket/temp"),
        ({"temp_location": "gs://bucket/photos/temp"}, 2, "lies in the input"),
        ({"temp_location": "s3://bucket/temp"}, 2, "is not in Cloud Storage"),
        ({"input": "s3://bucket/photos"}, 1, "workers have no credentials for s3://bucket/photos"),
        ({"output": "s3://bucket/out"}, 1, "workers have no credentials for s3://bucket/out"),
        ({"s3_secret_access_key": "made-up"}, 2, "set the AWS_ variables"),
        ({"exclude": "exclude.csv"}, 2, "exclude.csv is on this machine"),
        ({"project": None}, 2, "Add --project"),
        ({"streaming": "true"}, 2, "Drop --streaming"),
        ({"input": "gs://bucket/fotos"}, 1, "There is nothing at gs://bucket/fotos"),
        ({"class_names": "gs://bucket/names.txt"}, 1, "spelling of --class_names"),
        ({"input": "gs://other/photos"}, 1, "gs://other/photos: there is no such bucket"),
        ({"output": "gs://other/records"}, 1, "no such bucket"),
        ({"temp_location": "gs://other/temp"}, 1, "no such bucket"),
    ],
)
def test_what_cannot_work_is_refused_before_any_cost(
    submit, service, changes, status, said, request
):
    if changes.get("input", "").startswith("s3://"):
        # The command asks S3 whether the input is a data set, and would wait for an answer.
        request.getfixturevalue("s3_server")
    done = submit(**changes)

    assert (done.returncode, service.posts) == (status, [])
    assert said in done.stderr


@pytest.mark.parametrize(
    ("action", "folder", "role"),
    [
        ("list", "photos", "objectViewer"),
        ("write", "records", "objectUser"),
        ("delete", "records", "objectUser"),
        ("write", "temp", "objectUser"),
    ],
)
def test_a_403_names_the_role(submit, service, fake_gcs, action, folder, role):
    fake_gcs.fault = lambda r: 403 if r.action == action and r.name.startswith(folder) else None

    done = submit()

    assert (done.returncode, service.posts) == (1, [])
    assert f"roles/storage.{role}" in done.stderr
    assert "--preflight=false" in done.stderr


def test_beam_cannot_stage_in_a_requester_pays_bucket(submit, fake_gcs, monkeypatch):
    fake_gcs.payers["bucket"] = set()
    monkeypatch.setenv("SHARDWRIGHT_BILLING_PROJECT", "payer")

    assert "Choose another bucket for --temp_location" in submit().stderr


def test_the_data_may_be_open_to_the_workers_alone(submit, fake_gcs):
    fake_gcs.fault = lambda request: 403 if request.name.startswith(("photos", "records")) else None

    done = submit(preflight="false")

    assert done.returncode == 0
    assert "summary cannot be shown" in done.stderr


def test_missing_credentials_are_refused_at_once(submit, service, monkeypatch):
    def none(**_):
        raise DefaultCredentialsError

    monkeypatch.setattr(google.auth, "default", none)

    done = submit(no_auth=None)

    assert (done.returncode, service.posts) == (1, [])
    assert "gcloud auth application-default login" in done.stderr


@pytest.mark.slow
def test_a_data_set_of_other_options_is_not_paid_for_twice(submit, service, fake_bucket, tmp_path):
    photos = fake_bucket.upload(cloud.draw_photos(tmp_path), "photos")
    beam_pipeline.convert(photos, "gs://bucket/records", **cloud.OPTIONS)

    refused = submit(*cloud.FLAGS, "--quality=70")
    assert (refused.returncode, service.posts) == (1, [])
    assert "made with --quality 90, not 70" in refused.stderr
    assert submit(*cloud.FLAGS, "--quality=70", "--overwrite").returncode == 0
    service.polls, service.script = 0, [Moment("DONE", [("found_up_to_date", 1)])]
    assert "gs://bucket/records is up to date" in submit(*cloud.FLAGS).stderr


@pytest.mark.parametrize("folder", ["Records_2024", "写真", "-" * 70, "a" * 99])
def test_job_names_are_valid_and_differ_by_output(folder):
    first, second = (job.job_name(f"gs://{bucket}/{folder}") for bucket in ("one", "two"))

    assert re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", first)
    assert first != second


def run_worker(job, graph, tmp_path, env=None):
    """Runs a job in a new process, which knows nothing of the command but the job's options."""
    files = write(tmp_path / "graph", graph), write(tmp_path / "job", json.dumps(job).encode())
    command = [sys.executable, "-m", staged_graph.__name__, *files]
    return subprocess.run(command, cwd=cloud.CHECKOUT, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("started_by", ["command", "template"])
def test_a_stop_on_a_worker_has_complete_commands(
    started_by, cli, service, beam_flags, fake_gcs, fake_bucket, tmp_path
):
    photos = fake_bucket.upload(draw_folders(tmp_path / "in", {"cats": 14}), "my photos")
    beam_pipeline.convert(photos, records := "gs://bucket/records", image_size=16)
    for name in fake_bucket.names("my photos/")[2:]:
        fake_gcs.remove("bucket", name)
    flags = [f"--{name}={value}" for name, value in beam_flags.items()]
    if started_by == "command":
        assert cli("update", records, "--wait=false", *flags).returncode == 0
        submitted = service.posts[0][1]
    else:
        parameters = [f"--input={photos}", f"--output={records}", f"--base={records}"]
        flags += ["--template_location=gs://bucket/job", "--job_name=from-the-service"]
        assert launch.main([*flags, *parameters, "--image_size=16", "--limit="]) == 0
        submitted = json.loads(fake_bucket.get("job"))

    worker = run_worker(submitted, staged(fake_bucket, "pipeline.pb"), tmp_path)

    message = failures.last_exception(worker.stderr)
    assert "StopError" in message and "shardwright ..." not in worker.stderr, worker.stderr
    # The command from the job's message starts a job that goes through.
    way = way_with("--accept removals", message)
    assert "--project=my-project" in way and not [word for word in way if "template" in word]
    for name in fake_bucket.names("temp/"):
        fake_gcs.remove("bucket", name)
    service.on_create = lambda job: staged_graph.run(staged(fake_bucket, "pipeline.pb"))
    done = cli(*way)
    assert done.returncode == 0, done.stderr
    assert json.loads(fake_bucket.get("records/stats.json"))["counts"]["written"] == 2


def test_workers_with_s3_credentials_of_their_own_get_none_of_ours(submit, cli, service):
    flags = {"input": "s3://bucket/photos", "preflight": "false", "wait": "false"}
    assert ways_on(submit(**flags).stderr) == []
    stopped = submit(**flags, sdk_container_image="example.test/with-keys:1")

    assert cli(*way_with("--accept worker_credentials", stopped.stderr)).returncode == 0
    ((_, submitted),) = service.posts
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in json.dumps(submitted)


@pytest.mark.slow
def test_workers_read_a_public_s3_bucket(
    submit, service, fake_bucket, s3_bucket, tmp_path, monkeypatch
):
    for name, data in published(draw_folders(tmp_path / "in", {"cats": 2})).items():
        s3_bucket.put(f"photos/{name}", data, ACL="public-read")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert submit(input=f"{s3_bucket.url}/photos", wait="false").returncode == 0
    ((_, submitted),) = service.posts
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in json.dumps(submitted)

    # Until the job's options replace it, the worker's address for S3 leads nowhere.
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    worker = run_worker(submitted, staged(fake_bucket, "pipeline.pb"), tmp_path, env)

    assert worker.returncode == 0, worker.stderr
    assert json.loads(fake_bucket.get("records/stats.json"))["counts"]["written"] == 2
