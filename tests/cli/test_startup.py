"""A local command leaves out Beam's cloud clients. Only a new process shows that."""

import json
import sys

from tests.support import cloud
from tests.support.images import draw_folders

COMMAND = """
import sys
from beam_pipeline.cli import main
status = main(sys.argv[1:])
print("BIGQUERY", "google.cloud.bigquery" in sys.modules)
sys.exit(status)
"""


def run(*arguments):
    return cloud.run(sys.executable, "-c", COMMAND, *arguments, cwd=cloud.CHECKOUT)


def test_buckets_work_without_them_and_nothing_warns(tmp_path, fake_bucket, fake_gcs):
    source = fake_bucket.upload(draw_folders(tmp_path / "in", {"cats": 3}), "in")

    done = run("convert", "--input", source, "--output", "gs://bucket/out")

    assert "BIGQUERY False" in done.stdout
    assert [line.split()[0] for line in done.stderr.splitlines() if line] == ["Found", "Done"]
    assert len(json.loads(fake_gcs.buckets["bucket"]["out/stats.json"].data)["shards"]) == 1


def test_any_flag_of_beams_brings_the_whole_of_beam(tmp_path):
    source = draw_folders(tmp_path / "in", {"cats": 3})

    assert "BIGQUERY True" in run("plan", "--input", source, "--runner", "DirectRunner").stdout
