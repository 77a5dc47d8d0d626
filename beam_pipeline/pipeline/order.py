"""From selected samples to work units, and what the output folder already knows of those."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.pipeline import packing, steps
from beam_pipeline.selection import units
from beam_pipeline.writing import identity


@beam.ptransform_fn
def OrderSamples(samples: PCollection, config: Config, stats: PCollection) -> Any:
    """Shuffles the samples by a hash of their ids. Gives `units`, and one list of `summaries`."""
    options = config.view(WriteOptions)
    unit_counts = stats | "CountUnits" >> beam.Map(units.count_units)
    recorded = stats | "Recall" >> beam.Map(lambda _: identity.recorded_units(options))
    ordered = (
        samples
        | "Pack" >> beam.ParDo(packing.PackFn())
        | "ByUnit" >> beam.FlatMap(units.deal, AsSingleton(unit_counts), config.seed)
        | "Gather" >> beam.GroupByKey()
        | "Sort" >> steps.map_pairs(units.make_unit, config.seed)
    )
    recognise = beam.Map(identity.recognise, AsSingleton(recorded), config.max_file_bytes)
    summaries = ordered | "Recognise" >> recognise | "Summaries" >> beam.combiners.ToList()
    return {"units": ordered, "summaries": summaries}
