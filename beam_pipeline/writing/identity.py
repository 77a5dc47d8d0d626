"""Whether a folder holds the very data set that a conversion would write.

Options are compared by name. The fingerprint is then worked out with the options and versions
that the folder recorded, so that neither an upgrade nor a new option changes it.
"""

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from beam_pipeline.config.views import FetchOptions, WriteOptions
from beam_pipeline.dataset import commits
from beam_pipeline.dataset.commits import Commit, UnitDigests
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.fetch import contents_digest
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.sample import hashing
from beam_pipeline.selection.units import UnitSummary, WorkUnit, unversioned_digest
from beam_pipeline.writing.overwrite import readable_stats

_AFTER_ENCODING = {"num_shards", "shard_size", "hosts", "index", "duplicates"}
# Fields of the schema that the first release lacked. They count only where they say something.
_ADDED_LATER = {"keypoint_mirrors", "class_edits"}
# A sample of the files may settle these options, which happens after the units are made.
_FROM_A_SAMPLE = ("value_range", "mask_values")
# These read no format that Pillow did not. `WantedDataset.is_misread` covers what they changed.
RASTER_LIBRARIES = {"tifffile", "imagecodecs"}
MISREAD = "in which an earlier version of Shardwright misread the depth or the bands of images"
# A unit as it is now, and as the folder's commit knew it if its files hold the same bytes.
Recognised = tuple[UnitSummary, UnitSummary]


def predates_rasters(stats: Stats) -> bool:
    """Returns whether a data set was written before depths, bands and masks were checked."""
    return RASTER_LIBRARIES.isdisjoint(stats.versions)


def other_option(options: WriteOptions, stats: Stats | None, fit: str | None = None) -> str | None:
    """`fit` is the one that the run chose, as `stats.json` has it, if that is known yet."""
    wanted = dict(options.recorded)
    if (fit := wanted.pop("fit") or fit) and wanted["image_size"]:
        wanted["fit"] = fit
    recorded = options.defaults | (stats.options if stats else wanted)
    for flag, value in wanted.items():
        if recorded[flag] != value and flag == "transform_digest":
            return "made with another version of its --transform"
        if recorded[flag] != value:
            return f"made with --{flag} {json.dumps(recorded[flag])}, not {json.dumps(value)}"
    return None


def recorded_units(options: WriteOptions) -> dict[str, UnitDigests]:
    """For `recognise`. None are of use under other options."""
    last = commits.last(options.output)
    given = {name: value for name, value in options.recorded.items() if name not in _FROM_A_SAMPLE}
    options = options._replace(recorded=given)
    # An update has compared each file's bytes already.
    if options.base or not last or other_option(options, readable_stats(options.output)):
        return {}
    return {digest: unit for unit in last.units for digest in (unit.listed, unit.unversioned)}


def recognise(
    unit: WorkUnit, recorded: dict[str, UnitDigests], options: FetchOptions
) -> Recognised:
    """A `chmod` changes a file's version, as a disguised edit does. Only its bytes can tell."""
    now = unit.summary
    if recorded and now.digest not in recorded:
        known = recorded.get(unversioned_digest(unit.samples()))
        if known and known.contents == contents_digest(unit.batch, options):
            return now, now._replace(digest=known.listed)
    return now, now


@dataclass(frozen=True)
class WantedDataset:
    options: WriteOptions
    spec: EncodeSpec
    units: list[Recognised]
    dropped: Counter[str]
    # Whether the data set to compare with was made by a decoder that got these images wrong.
    is_misread: bool = False

    def fingerprint(self) -> str:
        return self._digest(self.options.recorded, library_versions(), [u[0] for u in self.units])

    def difference(self, last: Commit, stats: Stats | None) -> str | None:
        options, versions = self.options.recorded, library_versions()
        if stats:
            if cause := other_option(self.options, stats, self.spec.schema.fit):
                return cause
            if self.is_misread:
                return MISREAD
            # A new decoder may read what was rejected. --overwrite asks for today's bytes.
            for name in sorted(versions.keys() - {"shardwright"}):
                if name in RASTER_LIBRARIES and name not in stats.versions:
                    continue
                may_read_more = name not in stats.versions and "unsupported" in stats.rejects
                is_other = stats.versions.get(name) != versions[name]
                if may_read_more or (is_other and self.options.overwrite):
                    return f"made without {name} {versions[name]}"
            options, versions = stats.options, stats.versions
        # `stats.json` has the fit that was chosen, and does not say whether a flag chose it.
        spellings = options, options | {"fit": None}
        units = [as_known for _, as_known in self.units]
        if last.fingerprint in (self._digest(each, versions, units) for each in spellings):
            return None
        return "made from other images or " + ("annotations" if stats else "options")

    def _digest(
        self, options: dict[str, Any], versions: dict[str, str], units: list[UnitSummary]
    ) -> str:
        """Released commit records hold this, so it may not change."""
        of_records = {name: options[name] for name in options.keys() - _AFTER_ENCODING}
        schema = dataclasses.asdict(self.spec.schema)
        schema = {key: value for key, value in schema.items() if value or key not in _ADDED_LATER}
        del schema["captions"]  # The units show that already.
        inner = hashing.digest(of_records, schema, self.spec.audit_every, versions)
        return hashing.digest(inner, options, sorted(unit[:5] for unit in units), self.dropped)
