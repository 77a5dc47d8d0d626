"""Stops a run whose detected layout leaves evidence unexplained, and offers the readings that work.

Detection does not try to know every layout. Where it cannot explain what it sees, each module in
`_FINDERS` proposes other readings, as flags. Only a reading that works on the sample of the listing
is offered, together with the counts that it gave.
"""

from collections.abc import Iterable, Iterator

from beam_pipeline import stops
from beam_pipeline.errors import DataError
from beam_pipeline.sources import trial
from beam_pipeline.sources.formats import box_lines, captions, detect, extra_tables, unread
from beam_pipeline.sources.layout import class_levels, mask_evidence
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import LayoutError, Unexplained
from beam_pipeline.stops import StopError, Way

# The first unexplained evidence is asked about. `unread` comes late, since it proposes no reading.
_FINDERS = (mask_evidence, box_lines, extra_tables, captions, unread, class_levels)
_SEE_READER = "For a layout that no flag reads, see --reader."
# A reading may leave other evidence unexplained. So many answers are combined into one command.
_MOST_ANSWERS = 3
_MOST_WAYS = 8


def plan_or_ask(probe: InputProbe) -> ReadPlan:
    """Returns the plan for the input's layout, if that layout explains everything in the input.

    Otherwise it raises a stop with the readings that work, or a DataError if there are none.
    """
    try:
        plan = detect.plan_reading(probe)
    except StopError:
        raise
    except DataError as error:
        raise _with_ways_on(error, probe) from None
    unexplained = _first_unexplained(probe, plan)
    if unexplained:
        ways = _offer(probe, _readings_for(unexplained, probe))
        raise stops.stop(unexplained.seen, *ways, advice=_advice(probe))
    return plan


def _with_ways_on(error: DataError, probe: InputProbe) -> DataError:
    """Returns a stop that offers other readings after detection failed, or else the error."""
    readings: list[Way] = []
    for unexplained in _all_unexplained(probe, ReadPlan()):
        readings += unexplained.readings
    if isinstance(error, LayoutError):
        readings += error.readings
    ways = _offer(probe, readings)
    if ways:
        return stops.stop(error.message, *ways, advice=_advice(probe))
    if isinstance(error, LayoutError):
        return DataError(f"{error.message}\n{_advice(probe)}")
    return error


def _advice(probe: InputProbe) -> str:
    if not probe.options.is_merged:
        return _SEE_READER
    return (
        "Flags apply to all inputs. To state this one's layout, convert it alone, and then give "
        "that data set as an input."
    )


def _all_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields the evidence that a plan leaves unexplained, unless the user has accepted it."""
    if probe.options.reader or plan.is_container:
        return
    for finder in _FINDERS:
        for unexplained in finder.find_unexplained(probe, plan):
            if unexplained.stop_name not in probe.options.accept:
                yield unexplained


def _first_unexplained(probe: InputProbe, plan: ReadPlan) -> Unexplained | None:
    return next(_all_unexplained(probe, plan), None)


def _readings_for(unexplained: Unexplained, probe: InputProbe) -> list[Way]:
    """Returns the proposed readings, and last the one that keeps the detected layout."""
    accepting = stops.accepting(unexplained.stop_name, unexplained.if_accepted)
    return [*unexplained.readings, accepting]


def _offer(probe: InputProbe, readings: Iterable[Way]) -> list[Way]:
    """Returns the readings that work, with their counts added to their meanings.

    A reading is left out if an earlier one gives the same counts, and has the same meaning or none.
    Keeping the detected folders is left out if an earlier path pattern states the same.
    """
    ways: dict[str, Way] = {}
    outcomes = set()
    for way, outcome in _working(probe, readings, _MOST_ANSWERS):
        keeps_folders = class_levels.STOP_NAME in str(way.flags.get("accept"))
        if str(outcome) in ways or (keeps_folders and str(outcome) in outcomes):
            continue
        outcomes.add(str(outcome))
        meaning = f"{way.meaning}, giving {outcome}" if way.meaning else str(outcome)
        ways.setdefault(meaning, Way(meaning, way.flags))
    offered = list(ways.values())
    # The last way keeps the detected layout, so it must not be cut off.
    return offered[:-1][: _MOST_WAYS - 1] + offered[-1:]


def _working(
    probe: InputProbe, readings: Iterable[Way], answers_left: int
) -> Iterator[tuple[Way, trial.Outcome]]:
    """Yields each reading that works, with its outcome.

    If a reading would stop again, it is combined with each answer to that next question. So the
    user never follows a command only to be asked about the layout once more.
    """
    for way in readings:
        if probe.options.is_merged and way.flags.keys() != {"accept"}:
            continue
        try:
            other_probe = probe.with_options(trial.with_flags(probe.options, way.flags))
            plan = detect.plan_reading(other_probe)
            unexplained = _first_unexplained(other_probe, plan)
            outcome = None if unexplained else trial.read_sample(other_probe, plan)
        except DataError:
            continue
        if outcome and outcome.works:
            yield way, outcome
        elif unexplained and answers_left > 1:
            answers = _readings_for(unexplained, other_probe)
            combined = [_combine(way, answer) for answer in answers]
            yield from _working(probe, combined, answers_left - 1)


def _combine(first: Way, second: Way) -> Way:
    """Returns the way that answers two questions at once."""
    flags = {**first.flags, **second.flags}
    if "accept" in first.flags and "accept" in second.flags:
        flags["accept"] = f"{first.flags['accept']},{second.flags['accept']}"
    meaning = first.meaning or second.meaning
    if first.meaning and second.meaning:
        meaning = f"{first.meaning}, and {second.meaning[0].lower()}{second.meaning[1:]}"
    return Way(meaning, flags)
