"""Gathers what `writing.settle` needs to know of the whole input."""

import apache_beam as beam
from apache_beam.pvalue import PCollection

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.encoding.survey import Survey
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.read import batches_as_read
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection import class_edits
from beam_pipeline.selection.sample_stats import classes_of


def take_survey(
    samples: PCollection, selected: PCollection, options: SelectionOptions
) -> PCollection:
    """Returns one `Survey`, of the samples as they were read and of the selected batches."""
    elements = selected
    as_read = batches_as_read(samples)
    if as_read and class_edits.are_asked_for(options):
        names = as_read | "ClassesAsRead" >> beam.Map(_class_names)
        elements = (selected, names) | "ToSurvey" >> beam.Flatten()
    return elements | "Survey" >> steps.merged(Survey, add=True)


def _class_names(samples: Batch) -> set[str]:
    return {name for names in classes_of(samples) for name in names}
