"""tract, which computes an fp16 graph in true fp16."""

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError, summary
from rope_export.runtimes.session import Content, Session, Setup, as_file, interface


class TractSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        import tract

        with as_file(content) as path:
            self._inputs, self._outputs = interface(path)
            try:
                self._model = tract.onnx().load(str(path)).into_model().into_runnable()
            except tract.TractError as error:
                raise RunError(summary(error)) from error

    def run(self, feeds: Arrays) -> Arrays:
        import tract

        try:
            results = self._model.run([feeds[name] for name in self._inputs])
        except tract.TractError as error:
            raise RunError(summary(error)) from error
        return {info.name: result.to_numpy() for info, result in zip(self._outputs, results, strict=True)}
