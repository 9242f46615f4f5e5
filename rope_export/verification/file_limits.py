"""Tests what a file says of its own range. A shorter range counts only where the file is shown to stop."""

from dataclasses import dataclass, replace
from itertools import product

import onnx_ir as ir

from rope_export.core.errors import NotRunError, RequestError, RunError
from rope_export.core.position_range import PositionRange
from rope_export.core.scenarios import Step
from rope_export.core.sizes import MAX_TOKENS, Size
from rope_export.detect.attention.token_axis import token_axis_changes
from rope_export.detect.sites import Detection, detect_rope
from rope_export.detect.tables.sampling import COUNTERS, Sampler
from rope_export.detect.tables.survey import Survey
from rope_export.onnx_files.dataflow import upstream
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_groups import CACHE_WRITERS
from rope_export.runtimes.ort import open_session
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError
from rope_export.verification.running.runner import OUT_OF_MEMORY
from rope_export.verification.scenarios.whole_models import step_at_given_position

# A file that takes no positions is run past its end only if that needs no more tokens than this.
MAX_TOKENS_RUN = 4097
# The first round finds the axis of the tokens, and the second how convolutions shorten it.
TOKEN_AXIS_ROUNDS = 2


@dataclass(frozen=True)
class Reading:
    """A file's RoPE, and how to feed the file within the limits that it really has."""

    feeder: Feeder
    # The RoPE that was found, or else why the search gave up.
    found: Detection | None = None
    error: RunError | None = None


def read_within_limits(file: OnnxFile, wanted: PositionRange | None, runnable: OnnxFile | None) -> Reading:
    """Find the file's RoPE, and keep only those of its limits that are shown to hold.

    Args:
        file: The file to read, with the limits that it claims.
        wanted: The range that is to be judged, or None if nothing is.
        runnable: The file as a runtime takes it, if it may be run with its weights.
    """
    model = file.model
    feeder = file.feeder
    reading = _read(
        model,
        feeder,
        recycles_cache=_recycles_cache(model, feeder),
        longest_pasts=_longest_pasts(model, feeder),
    )

    for _ in range(TOKEN_AXIS_ROUNDS):
        if reading.found and not reading.feeder.signature.is_resampled:
            changes = token_axis_changes(reading.found)
            if changes:
                reading = _read(model, reading.feeder, **changes)

    claimed_last = feeder.signature.last_position
    if wanted and claimed_last is not None and claimed_last < wanted.last:
        is_confirmed = _stops(reading, claimed_last + 1, wanted.count, runnable)
        if not is_confirmed:
            reading = _read(model, reading.feeder, last_position=None)

    if reading.found:
        positions_per_token = _positions_per_token(reading.found)
        if positions_per_token > 1:
            reading = _read(model, reading.feeder, positions_per_token=positions_per_token)
    return reading


def _read(model: ir.Model, feeder: Feeder, **changes: object) -> Reading:
    """Search the model for its RoPE, with these changes to the fields of its signature."""
    feeder = replace(feeder, signature=replace(feeder.signature, **changes))  # type: ignore[arg-type]
    try:
        return Reading(feeder, detect_rope(model, feeder))
    except RunError as error:
        return Reading(feeder, error=error)


def _stops(reading: Reading, first: int, count: int, runnable: OnnxFile | None) -> bool:
    """Tell whether positions from `first` on give an error or NaN: in the tables, and in a run."""
    signature = reading.feeder.signature
    if _has_no_such_input(signature, first):
        return True

    answers = [_tables_stop(reading.found, first, count) if reading.found else None]
    if runnable:
        answers += [_run_stops(runnable, reading.feeder, position) for position in (first, count - 1)]
    # An answer of None cannot tell. One of them must see the file stop, and none may see it go on.
    return True in answers and False not in answers


def _has_no_such_input(signature: Signature, position: int) -> bool:
    """Tell whether the file's fixed sizes leave no way to give it this position."""
    if signature.takes_positions:
        return False
    if signature.two_dimensional:
        return signature.static or bool(signature.fixed("height") and signature.fixed("width"))
    return signature.capacity is not None and signature.capacity <= position


def _tables_stop(detection: Detection, first: int, count: int) -> bool | None:
    """Tell whether every table stops from position `first` on. Return None if that cannot be told."""
    samplers = [Sampler(detection.evaluator, site, detection.probes) for site in detection.sites]
    if not samplers or any(sampler.tables_are_inputs for sampler in samplers):
        return None
    if not _tables_can_be_computed(samplers, detection):
        return None
    signature = samplers[0].signature
    try:
        if signature.two_dimensional and not signature.takes_positions:
            steps = _steps_at(signature, first) + _steps_at(signature, count - 1)
            return all(sampler.refuses(step) for sampler, step in product(samplers, steps))
        return all(Survey(sampler).stops_from(first, count) for sampler in samplers)
    except (UnknownError, NotRunError):
        return None


def _tables_can_be_computed(samplers: list[Sampler], detection: Detection) -> bool:
    """Tell whether the tables work within the range. Only then does an error past it show that they stop."""
    try:
        for sampler, probe in product(samplers, detection.probes):
            list(sampler.samples(probe.step))
    except (RunError, NotRunError):
        return False
    return True


def _run_stops(runnable: OnnxFile, feeder: Feeder, position: int) -> bool | None:
    """Tell whether a run with the weights refuses this position. Return None if that cannot be told."""
    steps = _steps_at(feeder.signature, position)
    if any(step.total > MAX_TOKENS_RUN for step in steps):
        return None
    try:
        feeds = [feeder.feeds(step) for step in steps]
        session = open_session(runnable)
    except (RunError, RequestError):
        return None

    for feed in feeds:
        try:
            if not feeder.signature.is_refusal(session.run(feed)):
                return False
        except RunError as error:
            if OUT_OF_MEMORY.search(str(error)):
                return None
    return True


def _steps_at(signature: Signature, position: int) -> list[Step]:
    """Return the smallest steps whose last token has this position."""
    if signature.takes_positions:
        return [step_at_given_position(signature, position)]
    side = position + 1
    if signature.two_dimensional:
        return [Step(signature.fitted(Size(2 * side, grid))) for grid in ((side, 2), (2, side))]
    if signature.decodes:
        size = signature.fitted(Size(1))
        return [Step(size, past=max(side - size.tokens, 0))]
    return [Step(signature.fitted(Size(side)))]


def _recycles_cache(model: ir.Model, feeder: Feeder) -> bool:
    """Tell whether a caller can go on feeding each present back once a cache of fixed size is full."""
    signature = feeder.signature
    entries = [entry for entry in signature.cache if entry.past and entry.axis is not None]
    if not (entries and signature.slots and signature.fixed("past")) or signature.attends_by_length:
        return False
    if any(entry.only_new or not entry.present for entry in entries):
        return False

    is_in_place = signature.cache_layout == "written in place"
    has_counter = any("length" in entry.kind for entry in signature.cache)
    if is_in_place and not (has_counter or signature.having(Role.POSITIONS, *COUNTERS)):
        # Its mask alone says where to write, and that has no entry for a further token.
        return False

    model = as_it_runs(model)
    outputs = {value.name: value for value in model.graph.outputs}
    presents = {str(entry.past): outputs[entry.present] for entry in entries}
    when_full = PartialEvaluator(model, feeder).at(Step(signature.fitted(Size(1)), past=signature.slots))
    try:
        for past, present in presents.items():
            if when_full.shape(present) != feeder.shape(past, when_full.step):
                return False
        scatters = (node for node in upstream(presents.values()) if operator(node) in CACHE_WRITERS)
        return not any(_writes_out_of_bounds(node, when_full) for node in scatters)
    except UnknownError:
        # It is not shown to stop, so it is judged as far as the range goes.
        return True
    except RunError:
        return False


def _longest_pasts(model: ir.Model, feeder: Feeder) -> dict[str, int]:
    """Return the most tokens of each growing past that the file cuts short, as to a window."""
    signature = feeder.signature
    if signature.cache_layout != "growing":
        return {}
    if not any(operator(output.producer()) == "Slice" for output in model.graph.outputs):
        return {}

    model = as_it_runs(model)
    evaluator = PartialEvaluator(model, feeder)
    outputs = {value.name: value for value in model.graph.outputs}
    after_long_past = evaluator.at(Step(signature.fitted(Size(1)), past=MAX_TOKENS))
    longest = dict[str, int]()
    for entry in signature.cache:
        if entry.past and entry.present and entry.axis is not None and not entry.only_new:
            try:
                length = after_long_past.shape(outputs[entry.present])[entry.axis]
            except RunError:  # It is then fed all the tokens, and a file that cannot take them fails.
                continue
            if length < MAX_TOKENS:
                longest[entry.past] = length
    return longest


def _writes_out_of_bounds(scatter: ir.Node, evaluation: Evaluation) -> bool:
    """Tell whether a node that writes into the cache is shown to have an index past its end."""
    is_tensor_scatter = operator(scatter) == "TensorScatter"
    data = scatter.inputs[0]
    indices = input_at(scatter, 2 if is_tensor_scatter else 1)
    if data is None or indices is None or indices in evaluation.flow.content:
        return False
    if is_tensor_scatter and scatter.attributes.get_string("mode") == "circular":
        return False

    shape = evaluation.shape(data)
    places = evaluation.value(indices)
    if operator(scatter) == "ScatterND":
        return bool((places >= shape[: places.shape[-1]]).any())
    axis = scatter.attributes.get_int("axis", -2 if is_tensor_scatter else 0)
    return bool((places >= shape[axis]).any())


def _positions_per_token(detection: Detection) -> int:
    """Return how many rows the tables have for each token of the input, if that is a whole number."""
    signature = detection.evaluator.feeder.signature
    if (
        signature.two_dimensional
        or signature.decodes
        or signature.having(Role.POSITIONS, Role.COS, Role.MASK)
    ):
        return 1
    sites = [site for site in detection.sites if site.rotations and "tokens" in site.pattern.rows]
    if not sites:
        return 1

    site = sites[0]
    ratios = set[float]()
    try:
        for probe in detection.probes:
            if site.runs_in(probe):
                phasors, _ = site.phasors(probe)
                ratios.add(phasors.shape[1] / probe.step.size.tokens)
    except RunError:  # The comparison of the tables meets the same error, and reports it.
        return 1

    # Two probes that agree show a ratio. A single one could be an offset, such as prefix tokens.
    probe_lengths = {probe.step.size.tokens for probe in detection.probes}
    if len(ratios) != 1 or len(probe_lengths) < 2:
        return 1
    [ratio] = ratios
    return int(ratio) if ratio.is_integer() else 1
