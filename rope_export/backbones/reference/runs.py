"""Takes an eager model through one scenario in several runs: as it is, under draws of noise, or changed."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import Decoder, ModelStep
from rope_export.backbones.reference.noise import rounding_noise
from rope_export.backbones.reference.routing import Offer, Route, Routing
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import ModelRaisedError, NotRunError, RequestError, summary

# A change gives a context in which the model computes something else.
Change = Callable[[], AbstractContextManager[object]]
# Each step of each draw of noise has a seed of its own.
SEEDS_PER_DRAW = 10_000
MAX_CAUSE_LENGTH = 200


@dataclass
class Run:
    """One way through a scenario, with its own cache. The outputs and routes are those of its last step."""

    decoder: Decoder
    steps_done: int = 0
    outputs: Arrays = field(default_factory=dict)
    routes: list[Route] = field(default_factory=list)

    def advance(self, step: ModelStep, routing: Routing) -> None:
        with routing:
            self.outputs = self.decoder.run(step)
        self.routes = routing.routes
        self.steps_done += 1


class ModelRuns:
    """All the runs of one scenario.

    The clean run leads. The others catch up only when they are asked for, and choose the experts that it did.
    """

    def __init__(self, backbone: Backbone, keeps_cache: bool) -> None:
        self._module = backbone.module
        self._new_run = lambda: Run(Decoder(backbone, keeps_cache))
        self.clean = self._new_run()
        self._others = dict[Hashable, Run]()
        self._history: list[tuple[ModelStep, list[Route]]] = []

    def advance(self, step: ModelStep, file_routes: Sequence[Offer] = ()) -> None:
        """Take the clean run one step on. It breaks ties between experts as the file did in `file_routes`.

        Raises:
            NotRunError: The model does not run at this step.
        """
        try:
            real_new_tokens = step.step.real_tokens[:, step.step.past :]
            self.clean.advance(step, Routing(file_routes, real_new_tokens))
        except (RequestError, NotRunError):
            raise
        except Exception as error:  # a model raises whatever its code does
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise NotRunError("it does not fit in memory") from error
            rejects_input = isinstance(error, ValueError | AssertionError)
            raise ModelRaisedError(does_not_run(summary(error)), rejects_input) from error
        self._history.append((step, self.clean.routes))

    def noisy(self, unit: float, draw: int) -> Run:
        """Return the run under draw number `draw` of noise, for a type whose unit roundoff is `unit`."""
        key = unit, draw

        def noise() -> AbstractContextManager[object]:
            return rounding_noise(self._module, unit, SEEDS_PER_DRAW * draw + self._others[key].steps_done)

        return self.changed(key, noise)

    def changed(self, key: Hashable, change: Change) -> Run:
        """Return the run that is kept under `key`, after taking it through any new steps under `change`."""
        run = self._others.setdefault(key, self._new_run())
        for step, routes in self._history[run.steps_done :]:
            with change():
                run.advance(step, Routing(pinned=routes))
        return run


def does_not_run(cause: str) -> str:
    return f"the eager model does not run there. {cause[:MAX_CAUSE_LENGTH]}"
