"""Beam's flags, credentials, the local runner, and failures that come back as text."""

import copy
import re
import sys
import traceback
from collections import Counter

import apache_beam as beam
import google.auth
import pytest
from apache_beam.options.pipeline_options import DebugOptions, SetupOptions, WorkerOptions
from google.oauth2.credentials import Credentials

import beam_pipeline
from beam_pipeline import storage
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.errors import DataError, NotFoundError, StorageError, UsageError
from beam_pipeline.pipeline import ignored_flags, runners, worker_settings
from beam_pipeline.storage import credentials
from beam_pipeline.writing.transaction import CommitConflict
from tests.support import cloud, fake_gcs
from tests.support.images import draw_folders, encoded, photo


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--regoin", "x"], "Did you mean --region?"),
        (["--temp_loc=gs://b/t"], "Did you mean --temp_location?"),
        (["--wiat=false"], "Did you mean --wait?"),
        (["--image_size", "8", "16"], "'16' belongs to no option"),
        (["--no_auth=maybe"], "it must be true or false"),
        (["--runner=DaskRunner"], "silently drops branches"),
        (["--runner=Nonesuch"], "Nonesuch"),
        (["--dry_run=true"], "`shardwright plan` writes nothing"),
        (["--wait=false"], "Add --runner DataflowRunner"),
        (["--template_location=gs://b/t"], "Add --runner DataflowRunner"),
    ],
)
def test_wrong_flags_are_refused_and_nothing_is_written(cli, tmp_path, flags, said):
    photos = draw_folders(tmp_path / "photos", {"": 1})

    done = cli("convert", "--input", photos, "--output", tmp_path / "records", *flags)

    assert done.returncode == 2
    assert said in done.stderr
    assert not (tmp_path / "records").exists()


@pytest.mark.parametrize(("value", "public"), [("", False), ("=true", False), ("=false", None)])
def test_beams_switches_take_hyphens_and_a_value(value, public):
    options = runners.beam_options([f"--no-use-public-ips{value}"])

    assert options.view_as(WorkerOptions).use_public_ips is public


@pytest.mark.parametrize(
    ("flags", "workers", "ignored"),
    [
        (["--region=x", "--machine_type=y", "--no_auth"], 2, ["--machine_type, --region"]),
        (["--direct_num_workers=4"], 2, ["--direct_num_workers", "--workers"]),
        (["--direct_num_workers=4", "--direct_running_mode=multi_threading"], None, []),
        (["--prism_location=p", "--setup_file=s"], None, ["--setup_file", "--prism_location"]),
        (
            ["--runner=PrismRunner", "--prism_location=p", "--parallelism=2"],
            None,
            ["--parallelism"],
        ),
        (["--runner=FlinkRunner", "--parallelism=2", "--environment_type=DOCKER"], None, []),
        (["--runner=DataflowRunner", "--region=x", "--job_endpoint=e"], None, ["--job_endpoint"]),
    ],
    ids=str,
)
def test_flags_that_a_runner_ignores_draw_a_warning(caplog, flags, workers, ignored):
    ignored_flags.warn(runners.beam_options(flags), workers)

    assert re.findall(r"This run ignores (.*?)\.", caplog.text) == ignored


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--runner=PrismRunner", "--prism_location=absent"], "absent is not a file.*go install"),
        (["--runner=FlinkRunner", "--flink_job_server_jar=absent"], "absent is not a file.*Java"),
        (["--runner=PrismRunner", "--prism_location=text"], "cannot start.*--prism_location"),
        (["--runner=PortableRunner"], "needs a --job_endpoint"),
        (
            ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:9", "--job_server_timeout=1"],
            "No job service answered at 127.0.0.1:9 within 1 s",
        ),
    ],
    ids=["binary", "jar", "no program", "no endpoint", "nobody there"],
)
def test_a_missing_job_service_is_an_expected_failure(tmp_path, monkeypatch, flags, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("not a program")
    # With workers elsewhere, nothing listens here.
    workers = ["--environment_type=EXTERNAL", "--environment_config=127.0.0.1:9"]
    pipeline = runners.new_pipeline(runners.beam_options([*flags, *workers]))
    _ = pipeline | beam.Impulse()

    with pytest.raises(beam_pipeline.ShardwrightError, match=f"(?s){said}"):
        runners.run_to_end(pipeline)


def test_a_change_to_a_local_pipelines_options_shows_in_its_views_and_in_no_copy():
    given = runners.beam_options(["--num_workers=2"])
    options = runners.new_pipeline(given).options
    assert options.view_as(WorkerOptions).num_workers == 2
    copied = copy.deepcopy(options)

    options.view_as(DebugOptions).view_as(WorkerOptions).num_workers = 3

    counts = [each.view_as(WorkerOptions).num_workers for each in (options, copied, given)]
    assert counts == [3, 2, 2]


WATCHED = """
import sys, grpc
from beam_pipeline.cli import main

def watch(event, arguments):
    # urllib3 binds a loopback socket on import, to learn whether there is IPv6, and never listens.
    is_probe = event == "socket.bind" and arguments[1] == ("::1", 0)
    if event in ("socket.bind", "socket.connect", "socket.getaddrinfo") and not is_probe:
        print("NETWORK", event, arguments)
        raise OSError("offline")

def refuse(*_, **__):
    print("NETWORK gRPC")
    raise OSError("offline")

sys.addaudithook(watch)
grpc.server = grpc.insecure_channel = grpc.secure_channel = refuse
status = main(sys.argv[1:])
print("FRAMEWORKS", {"tensorflow", "keras", "jax"} & sys.modules.keys())
sys.exit(status)
"""


@pytest.mark.slow
def test_direct_runner_is_offline_and_opens_no_port(tmp_path):
    photos = draw_folders(tmp_path / "photos", {"cats": 3})
    flags = ["--input", photos, "--output", tmp_path / "records", "--runner", "DirectRunner"]
    flags.append("--region=nowhere")

    done = cloud.run(sys.executable, "-c", WATCHED, "convert", *flags, cwd=cloud.CHECKOUT)

    assert "Warning: This run ignores --region." in done.stderr
    assert "NETWORK" not in done.stdout
    assert "FRAMEWORKS set()" in done.stdout


def test_a_bucket_costs_one_request_an_image_and_few_more(fake_gcs, fake_bucket):
    for number in range(60):
        fake_gcs.put("bucket", f"photos/{number}.jpg", encoded(photo(number)))
    fake_gcs.requests.clear()

    beam_pipeline.convert("gs://bucket/photos", "gs://bucket/records")

    sources = Counter(r for r in fake_gcs.requests if r.name.endswith(".jpg"))
    assert sources == {("read", "bucket", f"photos/{number}.jpg"): 1 for number in range(60)}
    # The client would ask on its own, in the background, and again after each 404.
    assert "get bucket" not in {request.action for request in fake_gcs.requests}


def test_a_proxy_in_the_environment_is_used(fake_gcs, fake_bucket, monkeypatch):
    fake_bucket.put("a", b"data")
    # The fake answers a proxy's requests too. Nothing listens at the other address.
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://localhost:9")
    monkeypatch.setenv("http_proxy", fake_gcs.url)
    monkeypatch.setenv("no_proxy", "example.test")

    assert storage.read("gs://bucket/a") == b"data"


@pytest.fixture
def logged_in(monkeypatch):
    """Default credentials whose token is the last scope that was asked for."""
    monkeypatch.setattr(google.auth, "default", lambda scopes: (Credentials(scopes[-1]), None))


def test_beams_scopes_reach_every_request(logged_in, fake_bucket, monkeypatch, tmp_path, cli):
    fake_bucket.upload(draw_folders(tmp_path, {"cats": 2}), "photos")
    fake_bucket.put("job.yaml", b"input: gs://bucket/photos\noutput: gs://bucket/records")
    tokens, route = set(), fake_gcs.FakeGcs.route

    def recording(self, method, path, query, headers, body):
        tokens.add(headers["authorization"])
        return route(self, method, path, query, headers, body)

    monkeypatch.setattr(fake_gcs.FakeGcs, "route", recording)

    done = cli("convert", "--config=gs://bucket/job.yaml", "--gcp_oauth_scope=mine")

    assert (done.returncode, tokens) == (0, {"Bearer mine"})
    assert credentials.current() == credentials.Identity()


def test_impersonation_follows_the_chain(logged_in):
    with runners.credentials_of(runners.beam_options(["--impersonate_service_account=a@p,b@p"])):
        chosen = credentials.current().credentials()

    assert (chosen.service_account_email, chosen._delegates) == ("b@p", ["a@p"])


def test_worker_processes_inherit_the_choice_of_credentials(fake_gcs, fake_bucket):
    fake_gcs.fault = lambda request: 401
    fake_gcs_read = (
        "from beam_pipeline import storage, ShardwrightError\n"
        "try: storage.read('gs://bucket/a')\n"
        "except ShardwrightError as error: print(error)"
    )

    with runners.credentials_of(runners.beam_options(["--no_auth"])):
        done = cloud.run(sys.executable, "-c", fake_gcs_read, cwd=cloud.CHECKOUT)

    assert done.stdout.endswith("Drop --no_auth.\n")


def report_of(error, during=None):
    try:
        try:
            raise during or KeyError("before")
        except Exception:
            raise error  # noqa: B904
    except Exception:
        return traceback.format_exc()


WRAPPERS = {
    "bare": "{}",
    "Beam": "Pipeline failed. {}\n",
    "Java": "java.lang.RuntimeException: Error received from SDK harness for instruction 7: {}\n"
    "\tat org.apache.beam.runners.fnexecution.control.FnApiControlClient.onNext(Client.java:1)",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("step", ["", " [while running 'Write/Gate']"])
@pytest.mark.parametrize(
    "error",
    [
        DataError("a.csv, line 3: no label.\nAdd one."),
        UsageError("Two paragraphs.\n\n  The second is indented."),
        CommitConflict("It is defined in another module."),
        NotFoundError("Cannot read gs://b/beam_pipeline.errors.UsageError: 猫.jpg\nTraceback.jpg"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_expected_failure_is_recovered_from_text(error, step, wrapper):
    report = report_of(type(error)(error.message + step), during=StorageError("earlier"))

    found = runners.expected_failure(RuntimeError(WRAPPERS[wrapper].format(report)))

    assert (type(found), found.message) == (type(error), error.message)


@pytest.mark.parametrize("bug", [ZeroDivisionError("oops"), FramingError("not for users")])
def test_a_bug_is_not_mistaken_for_the_error_that_was_being_handled(bug):
    report = report_of(bug, during=NotFoundError("There is no such file."))

    assert runners.expected_failure(RuntimeError(report)) is None
    assert runners.expected_failure(bug) is None


def test_a_job_services_workers_are_told_who_pays(monkeypatch):
    monkeypatch.setenv(credentials.BILLING_VARIABLE, "payer")
    pipeline = runners.new_pipeline(runners.beam_options(["--runner=PortableRunner"]))

    runners.equip_workers(pipeline)

    assert pipeline.options.view_as(SetupOptions).beam_plugins == [worker_settings.__name__]
    assert "shardwright_billing_project=payer" in pipeline.options.view_as(DebugOptions).experiments
