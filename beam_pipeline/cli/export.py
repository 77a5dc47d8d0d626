"""Implements `shardwright export`, which writes a trained model for LiteRT or as a SavedModel."""

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.tools.text import byte_size, printable
from beam_pipeline.training import backend, model_folder, splits
from beam_pipeline.training.export import files

_ABOUT = "Exports a classifier or a detector, with its labels. The export takes uint8 images."
_EXAMPLES = """\
  shardwright export --model_dir detector --output detector.tflite --max_detections 25
  shardwright export --model_dir detector --output phone.tflite --metadata mediapipe \\
      --quantize full_int8 --data records
  shardwright export --model_dir gs://bucket/model --format saved_model --output serving/1"""


def main(arguments: list[str]) -> None:
    """Exports a model, and prints the export's size, labels, input, outputs and score."""
    parser = FlagParser("export", ExportOptions, _ABOUT, _EXAMPLES)
    options = ExportOptions(**parser.parse_values(arguments))
    card = model_folder.read_card(options.model_dir)
    model_folder.check_folds_can_be_averaged(options.model_dir, card)
    with console.reporting():
        files.check(options, card)
        if options.data:
            # A problem with the data set should show before TensorFlow's slow import.
            splits.read_stats_without_tensorflow(options.data)
        # Both export formats need TensorFlow, whichever backend trained the model.
        with backend.running("export", "tensorflow"):
            from beam_pipeline.training.export.graph import export

            exported = export(options, card)
    lines = [
        f"Wrote {options.output}, {byte_size(exported.size)}.",
        f"Labels: {exported.labels}",
        f"Input: {exported.input}",
        *(f"Output: {output}" for output in exported.outputs),
    ]
    if card.crop_fraction != 1:
        lines.append(
            f"Crop: the model expects the central {card.crop_fraction:.1%} of each side of an "
            "image, and the export does not crop."
        )
    if exported.scores:
        lines.append(f"Score: {exported.scores}")
    elif options.quantize != "none" and not options.data:
        lines.append("Score: not measured. Pass --data to compare the export with the model.")
    print(printable("\n".join(lines)))
