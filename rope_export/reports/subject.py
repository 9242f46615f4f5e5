"""Which graph a result is about."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Subject:
    source: str
    label: str
    dtype: str
    provider: str
    target: str
    graph: str
    part: str | None = None
    layer_type: str | None = None

    @property
    def title(self) -> str:
        return f"{self.label}, {self.dtype}"
