"""What the rewrites did and did not do, a line each."""

from dataclasses import dataclass, field


@dataclass
class Log:
    changed: list[str] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
