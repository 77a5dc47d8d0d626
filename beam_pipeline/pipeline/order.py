"""From selected samples to work units, and what the output folder already knows of those."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import FetchOptions, WriteOptions
from beam_pipeline.pipeline import steps
from beam_pipeline.selection import units
from beam_pipeline.writing import identity


@beam.ptransform_fn
def OrderSamples(batches: PCollection, config: Config) -> Any:
    """Shuffles the samples by a hash of their ids. Gives `units`, and one list of `summaries`."""
    options = config.view(WriteOptions)
    sizes = batches | "Measure" >> steps.merged(units.SplitSizes, add=True)
    recorded = sizes | "Recall" >> beam.Map(lambda _: identity.recorded_units(options))
    ordered = (
        batches
        | "ByBlock" >> beam.FlatMap(units.deal, AsSingleton(sizes), config.seed, config.append)
        | "Gather" >> beam.GroupByKey()
        | "Sort" >> steps.flat_map_pairs(units.make_units, AsSingleton(sizes))
    )
    recognise = beam.Map(identity.recognise, AsSingleton(recorded), config.view(FetchOptions))
    summaries = ordered | "Recognise" >> recognise | "Summaries" >> beam.combiners.ToList()
    return {"units": ordered, "summaries": summaries}
