"""Imports only as much of Beam as a local run needs.

Importing Beam also imports the clients of BigQuery, Pub/Sub, Dataflow and several file systems, if
they are installed. That takes about half of its time and memory, and a local run uses none of them.
Shardwright opens buckets with clients of its own.
"""

import gc
import logging
import sys

from beam_pipeline import imports

# Beam does without each of these if it is absent.
_UNUSED_MODULES = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.azure.blobstoragefilesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.hadoopfilesystem",
    "apitools",
    "bson",
    "google.api_core",
    "google.auth",
    "google.cloud.dataflow",
    "oauth2client",
    "pandas",
    "pymongo",
)


def import_beam_for_local_run(arrow_needs_pandas: bool = False) -> None:
    """Imports Beam without its cloud connectors, unless it is imported already.

    Afterwards this process cannot submit a Dataflow job, and a user's Beam code would miss those
    connectors. So only a command that does neither may call this. Arrow does without pandas too,
    unless `arrow_needs_pandas`.
    """
    if "apache_beam" in sys.modules:
        return
    # It would warn that `bson` is absent.
    logging.getLogger("apache_beam.io.mongodbio").setLevel(logging.ERROR)
    # The import makes half a million objects that live for ever, so collecting them is a waste.
    gc.disable()
    try:
        with imports.hiding(*_UNUSED_MODULES):
            from apache_beam.runners.portability.fn_api_runner import worker_handlers
        if not arrow_needs_pandas:
            imports.keep_arrow_from_importing_pandas()
        gc.freeze()
    finally:
        gc.enable()
    # A step reads each side input once. To cache it, Beam would first walk all modules' globals.
    worker_handlers.STATE_CACHE_SIZE_MB = 0
