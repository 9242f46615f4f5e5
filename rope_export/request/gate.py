"""Turns the options that every verdict shares into a gate: what a graph is held to, and where it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import onnx_ir as ir

from rope_export.core.dtypes import DType
from rope_export.core.sizes import parse_max_position
from rope_export.core.targets import Target, parse_target
from rope_export.onnx_files.precision import computes_in_fp16
from rope_export.request.options import FILE_TARGET, GateOptions, several
from rope_export.runtimes.providers import (
    FP16_DEVICE,
    PROVIDERS,
    TRUE_FP16,
    Devices,
    Provider,
    available_provider,
    on_chip,
)
from rope_export.verdict.codes import parse_ignored
from rope_export.verdict.decision import verdict
from rope_export.verdict.obligations import ROPE_ONLY, Command, Request, obligations, parse_required
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import Report, Subject, ToolRun

if TYPE_CHECKING:
    from rope_export.verification.against import Against


@dataclass(frozen=True)
class Gate:
    """What a graph is held to, and where it runs."""

    target: Target
    provider: Provider
    max_position: int | None
    ignored: list[str]
    required: tuple[str, ...] = ()
    # The target's own tools that run as well.
    vendors: tuple[Provider, ...] = ()
    # If none does: the one that cannot, and why in a few words.
    not_run: tuple[ToolRun, ...] = ()
    lacks_tool: str = ""

    @classmethod
    def of(cls, options: GateOptions, target_name: str | None = None) -> Self:
        """Check the options, and return their gate. `target_name` picks one of several targets.

        Raises:
            RequestError: An option has a value that cannot be used.
        """
        target = parse_target(target_name or (FILE_TARGET if options.target is None else options.target))
        asked = available_provider(options.provider or "cpu")
        target_tools = [PROVIDERS[name] for name in target.providers]
        provider, *target_tools = on_chip([asked, *target_tools], options.chip)
        vendors = []
        if not options.provider:
            # The CPU's run has given the numbers that a compiler's stand-in would.
            vendors = [replace(tool, stand_in=None) for tool in target_tools if tool.is_installed]

        gate = cls(
            target,
            provider,
            parse_max_position(options.max_position),
            parse_ignored(options.ignore),
            parse_required(several(options.require)),
            tuple(vendors),
        )
        if not target.has_vendor or vendors or provider.name in target.providers:
            return gate

        # None of the target's own tools will run.
        if not target_tools:
            return replace(gate, lacks_tool=f"{target.name} has none that runs here")
        tool = target_tools[0]
        if tool.is_installed:
            remark = "--provider names another"
            lacks_tool = remark
        else:
            remark = f"run `rope-export install {tool.name}`"
            lacks_tool = "not installed"
        not_run = ToolRun(tool.name, tool.tool, "not_run", remark=remark)
        return replace(gate, not_run=(not_run,), lacks_tool=lacks_tool)

    def judge(
        self,
        command: Command,
        observed: Observations,
        subject: Subject,
        further: Sequence[Provider] = (),
        against: "Against | None" = None,
        rope_only: bool = False,
    ) -> Report:
        """Give the verdict on one graph.

        Args:
            command: The command that is being run.
            observed: All the evidence that was gathered.
            subject: How the report names the graph.
            further: The providers that it had to run on, beside the first.
            against: What a whole file was compared with. None means a graph of the RoPE alone, which is
                held to float64.
            rope_only: Whether --rope-only was given.
        """
        request = Request(
            command,
            lacks_rope=against.lacks_rope if against else "",
            lacks_attention=against.lacks_attention if against else "a graph of the RoPE alone has none",
            lacks_outputs=against.lacks_outputs if against else "",
            rope_only=rope_only,
            has_rope=against.has_rope if against else True,
            lacks_runs=against.lacks_runs if against else "",
            providers=tuple(provider.name for provider in further),
            lacks_tool=ROPE_ONLY if rope_only and self.target.has_vendor else self.lacks_tool,
            fp16_device=self.fp16_device,
            has_max_position=self.max_position is not None,
            required=self.required,
        )
        report = verdict(obligations(request), observed, subject, self.ignored)
        if not rope_only:
            report.tools += self.not_run
        return report

    @property
    def static(self) -> bool:
        """Whether the graph must have fixed sizes."""
        return self.target.static or self.provider.static

    @property
    def fp16_device(self) -> bool:
        """Whether the graph will run on a device that computes in fp16."""
        return self.target.runs_in_fp16 or self.provider.fp16_only

    def devices_for(self, model: ir.Model, scratch: Path) -> Devices:
        """Return where a whole model runs: on the provider, in emulated fp16, and on vendors' tools."""
        computing_provider = self.provider.stand_in or self.provider
        emulations = []
        if self.fp16_device:
            if computing_provider is not FP16_DEVICE:
                emulations.append(FP16_DEVICE)
        elif computing_provider.name == "cpu" and computes_in_fp16(model):
            emulations.append(TRUE_FP16)
        return Devices(self.provider, [*emulations, *self.vendors], scratch)

    def has_dtype(self, dtype: DType) -> bool:
        return dtype.name in self.target.dtypes and dtype.name in self.provider.dtypes
