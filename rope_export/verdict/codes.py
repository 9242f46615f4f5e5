"""Every finding's code, and what `explain` says about it. A code keeps its name and meaning."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rope_export.core.errors import RequestError, choose

Severity = Literal["error", "warning", "ignored"]


@dataclass(frozen=True)
class Code:
    name: str
    meaning: str
    why: str
    remedy: str
    severity: Severity = "error"


CODES: dict[str, Code] = {}


def _define(name: str, meaning: str, why: str, remedy: str, severity: Severity = "error") -> Code:
    CODES[name] = Code(name, meaning, why, remedy, severity)
    return CODES[name]


def parse_code(name: str) -> Code:
    return CODES[choose("code", name.replace("_", "-"), CODES)]


TILE = _define(
    "tile",
    "The graph holds a Tile node.",
    "Converters for edge devices refuse Tile or move it to the CPU. torch's tile and repeat both emit it.",
    "`rope-export fix` replaces it. In the model, use torch.cat or expand in place of tile and repeat.",
)
CONTROL_FLOW = _define(
    "control-flow",
    "The graph holds an If, Loop or Scan node.",
    "NPUs have no control flow, and TensorRT refuses an If whose branches differ in shape.",
    "`rope-export fix` folds an If whose condition is known. In the model, select with torch.where.",
)
WIDE_TYPE = _define(
    "wide-type",
    "A tensor is float64 or complex.",
    "Most runtimes have no kernels for these types, or narrow them without saying so.",
    "Make tables in float64 outside the graph, store them as fp32, and rotate with real cos and sin.",
)
RANDOM = _define(
    "random",
    "The graph holds a random operator.",
    "A training-time augmentation was traced, so every run gives another result.",
    "Call .eval() on the module before exporting it.",
)
INVALID = _define(
    "invalid",
    "The full ONNX checker rejects the graph.",
    "An ill-typed graph passes the default checker and then fails to load.",
    "Mend the node that the message names.",
)
DROPPED_INPUT = _define(
    "dropped-input",
    "An input is missing from the graph, or no output depends on it.",
    "The exporter took the value as a constant, so the graph is right for the traced value only.",
    "The file alone cannot mend this. Export it from code that keeps the input a tensor, with no .tolist() "
    "or int().",
)
STATIC_AXIS = _define(
    "static-axis",
    "An axis that should be dynamic has a fixed size.",
    "int(size) or a comparison in Python fixes an axis without a warning. Other sizes then do not run.",
    "Keep sizes symbolic while tracing, and trace with sizes above 1.",
)
INTERFACE = _define(
    "interface",
    "An input or output has another name, type or shape than was asked for.",
    "Callers would feed or read the wrong tensor.",
    "Export with the names, types and shapes that the message gives.",
)
OPSET = _define(
    "opset",
    "The opset or IR version is not the one asked for, or is newer than the target reads.",
    "The exporter keeps its own opset when a conversion fails, and carries on.",
    "Export for the target's opset, and check what was written.",
)
TARGET_OPERATOR = _define(
    "target-operator",
    "An operator is not on the target's list.",
    "The vendor's converter refuses the graph, or runs that node on the CPU.",
    "Export with this --target, or express the step with listed operators.",
)
TARGET_ATTRIBUTE = _define(
    "target-attribute",
    "An operator is used in a form that the target lacks.",
    "SNPE refuses allowzero, a strided Slice leaves Rockchip's NPU, and Core ML needs constant bounds.",
    "Export with this --target.",
)
TARGET_TYPE = _define(
    "target-type",
    "A tensor has a type or rank that the target lacks.",
    "The vendor's converter refuses the graph, or narrows the type without saying so.",
    "Export with this --target and a --dtype that it has.",
)
TARGET_SHAPE = _define(
    "target-shape",
    "An input has a dynamic axis, but the target takes fixed sizes only.",
    "NPU compilers plan memory for one size.",
    "Fix the sizes with --grid or --length.",
)
WIDE_INDEX = _define(
    "wide-index",
    "An input is int64, and the target counts in int32.",
    "Converters narrow it, which is harmless for token ids and positions, but callers must then feed int32.",
    "Export with this --target to get int32 inputs.",
    "warning",
)
FP16_ANGLES = _define(
    "fp16-angles",
    "The graph takes Sin or Cos of large angles. An error if they are fp16 in the file, "
    "the target or the provider.",
    "NPUs compute in fp16 whatever the graph says. An angle near 2,000 is then off by about a radian.",
    "`rope-export fix` with an NPU target, such as qnn, puts lookups or constants in their place. Angles "
    "that it cannot replace must be taken from a stored table.",
    "warning",
)
EXPORT_FAILED = _define(
    "export-failed",
    "The exporter raised an error.",
    "There is no graph to check.",
    "Rewrite the step that the message names. Branches on a tensor's value and rare operators do not export.",
)
RUN_FAILED = _define(
    "run-failed",
    "The runtime could not load the graph, or failed at some size.",
    "A graph can pass the checker and the traced size, and still fail at another size or batch.",
    "If it runs at other sizes, a size was fixed at export: export it again with dynamic sizes. "
    "Otherwise mend the node that the message names.",
)
RUNTIME_CRASH = _define(
    "runtime-crash",
    "A runtime crashed or hung.",
    "The same is likely to happen where the graph is deployed.",
    "Try another --target or version of the runtime, and report the crash to its vendor. "
    "A large model may be "
    "too slow for an emulator: --provider cpu leaves that out.",
)
FP16_OVERFLOW = _define(
    "fp16-overflow",
    "A value is too large for fp16, and an output changes with it.",
    "onnxruntime's CPU computes fp16 in fp32, and hides it. On a device, the result is zeros or NaN.",
    "`rope-export fix` with an fp16 target, such as qnn, "
    "rewrites norms and masks so that they stay in range. "
    "Anything else must be scaled down in the model.",
)
CPU_FALLBACK = _define(
    "cpu-fallback",
    "A node ran on the CPU instead of the provider asked for.",
    "The result then says nothing about the device, and the deployed graph would be slow.",
    "Use a --target or --dtype whose operators the provider has.",
)
MISMATCH = _define(
    "mismatch",
    "An output is further from the expected value than rounding can explain, or is NaN or infinite.",
    "The graph computes something else, at least at this size.",
    "Compare the sizes that fail with those that pass: a size, a threshold or a dtype was baked in.",
)
UNGUARDED = _define(
    "unguarded",
    "The graph returned numbers for an input outside its valid range.",
    "Past the end of a lookup table, any number is wrong, and the caller cannot tell.",
    "Export it again with rope-export. If it was quantized afterwards, `rope-export fix` restores its guard.",
)
NOTHING_COMPARED = _define(
    "nothing-compared",
    "No case ran, so no numbers were compared.",
    "A pass must mean that the graph is right.",
    "See why each case was not run.",
)
BLIND = _define(
    "blind",
    "The comparison would also pass if the model's RoPE were broken.",
    "With small random weights attention is uniform, and RoPE changes the output less than rounding does.",
    "Compare in fp32, with trained weights or with random ones of standard deviation 1/sqrt(fan-in).",
)
UNTESTED_RANGE = _define(
    "untested-range",
    "A size that was asked for, or one at which the model changes its behaviour, could not be checked.",
    "A pass covers all that was asked for. A threshold that was frozen at export shows only past it.",
    "If you never run such sizes, say where you stop with --max-position, or pass --ignore untested-range.",
)
NOT_CHECKED = _define(
    "not-checked",
    "Something that a pass needs was not checked, or something that --require asks for.",
    "A pass says that everything asked for was shown to be right. That no fault was noticed is not enough.",
    "See why it was not checked. If that is rope-export's own limit, report it with the file.",
)
REFUSED = _define(
    "refused",
    "One of several files could not be checked at all.",
    "Nothing is known about it. The run ends with status 2, and the other files have their verdicts.",
    "Mend what the message names.",
)
WEIGHTS = _define(
    "weights",
    "A quantized file's weights were not shown to be the model's, to within their quantizer.",
    "A right int4 file can be as far from the model as a wrong one, so its outputs alone cannot tell.",
    "Name the checkpoint that the file was quantized from. If the quantizer changes the weights first, as "
    "AWQ does, set a limit with --min-snr, or leave the weights out with --rope-only.",
)
LOW_SNR = _define(
    "low-snr",
    "A quantized file's output has a lower signal-to-noise ratio than --min-snr, or is mostly noise.",
    "The quantization loses more than you allow.",
    "Quantize with more bits or smaller blocks, or calibrate on inputs like those of --inputs.",
)
UNMATCHED_OUTPUT = _define(
    "unmatched-output",
    "An output of the file is none of the model's, by name, position or shape.",
    "Its numbers were not compared, so it could hold anything.",
    "Compare with a file.py:function whose model returns it too, or pass --ignore unmatched-output.",
)
RUNTIME_OPERATOR = _define(
    "runtime-operator",
    "The graph holds an operator that is onnxruntime's own, and not ONNX's.",
    "Other runtimes and most converters cannot load it.",
    "If the file is for onnxruntime, pass --target onnxruntime.",
    "warning",
)
ANALYSIS_FAILED = _define(
    "analysis-failed",
    "rope-export could not run a part of the graph on its own. An error where the target needs that.",
    "The file may well be right, but the rewrite or the search that needed that part was not done.",
    "Describe the inputs with --against file.py:function, or report this to rope-export with the file.",
    "warning",
)
MEND_IT = "`rope-export fix --against` replaces it by the model's."
ROPE_FREQUENCIES = _define(
    "rope-frequencies",
    "The file's frequencies differ from the model's: in theta, in the scaling, or in their rounding.",
    "Exporters drop scalings that they do not know. Short prompts still read well, and long ones do not.",
    MEND_IT,
)
ROPE_PAIRING = _define(
    "rope-pairing",
    "The file pairs other channels than the model, rotates other channels, or turns them the other way.",
    "Attention is then wrong from the second token on, unless the weights were reordered to suit.",
    f"{MEND_IT} If the weights were reordered to suit, "
    "show that with the model's weights and a float file, or "
    "pass --ignore rope-pairing.",
)
ROPE_AMPLITUDE = _define(
    "rope-amplitude",
    "The factor on the file's cos and sin is not the model's.",
    "YaRN and LongRoPE sharpen attention by this factor, at every position.",
    f"{MEND_IT} If the file applies the factor elsewhere, "
    "show that with the model's weights and a float file, "
    "or pass --ignore rope-amplitude.",
)
ROPE_THRESHOLD = _define(
    "rope-threshold",
    "The file's frequencies switch or grow at another length than the model's, or never.",
    "A trace holds one side of a Python branch, so the other side's lengths get the wrong frequencies.",
    f"{MEND_IT} If you stay below both thresholds, say so with --max-position.",
)
ROPE_POSITIONS = _define(
    "rope-positions",
    "A token gets another position than in the model: wrapped, clamped, rounded, not offset, "
    "or on too few axes.",
    "The file runs without an error, and attends to the wrong tokens.",
    MEND_IT,
)
ROPE_RANGE = _define(
    "rope-range",
    "The file's tables end before the range does. A warning if its metadata or fixed sizes say so, and it "
    "is shown to stop there.",
    "A longer sequence fails at run time, or reads past the table.",
    "`rope-export fix --against` lengthens them, or widens their quantized range. If you never go so far, "
    "say where you stop with --max-position.",
)
ROPE_LAYERS = _define(
    "rope-layers",
    "The file has other layers than the model, other layers rotate, or only one of q and k does.",
    "Attention then depends on absolute positions, or on none.",
    "Export it again from code that rotates q and k in those layers. If the model has layers without RoPE, "
    "compare with its config.json, since a spec file does not say which.",
)
ROPE_UNREADABLE = _define(
    "rope-unreadable",
    "The file's RoPE could not be read, and no outputs stood in for it.",
    "Nothing is known about it, and a pass must mean that it is right.",
    "Compare a float file with the model's weights, over a range that fits in memory: see --max-position.",
)
MEND_ATTENTION = "`rope-export fix --against` sets it to the model's."
ATTENTION_SCORES = _define(
    "attention-scores",
    "A layer differs from the model's in the scale, soft cap or bias of its scores, or in a norm.",
    "Attention is then sharper or flatter than the model was trained with, at every position.",
    f"{MEND_ATTENTION} If the scale was folded into the weights, show that with the model's weights, "
    "or pass --ignore attention-scores.",
)
ATTENTION_MASK = _define(
    "attention-mask",
    "A query sees other keys than in the model: in causality, the window, padding, or the cache's slots.",
    "Short prompts may still be right. Long or padded ones attend to the wrong tokens.",
    f"{MEND_ATTENTION} If you never go so far, say where you stop with --max-position.",
)
ATTENTION_UNREADABLE = _define(
    "attention-unreadable",
    "An attention layer could not be run beside the model's, and no outputs stood in for it.",
    "Nothing is known about its scale, its mask or its cache, and a pass must mean that they are right.",
    "Compare a float file with the model's weights. If only its RoPE matters, "
    "pass --ignore attention-unreadable.",
)
# A pass with one of these would say nothing about the graph.
NEVER_IGNORED = (
    MISMATCH,
    UNGUARDED,
    FP16_OVERFLOW,
    NOTHING_COMPARED,
    NOT_CHECKED,
    REFUSED,
    WEIGHTS,
    LOW_SNR,
    BLIND,
    EXPORT_FAILED,
    RUN_FAILED,
    RUNTIME_CRASH,
    CPU_FALLBACK,
    ROPE_FREQUENCIES,
    ROPE_THRESHOLD,
    ROPE_POSITIONS,
    ROPE_RANGE,
    ROPE_LAYERS,
    ROPE_UNREADABLE,
)


def parse_ignored(names: str | Iterable[str]) -> list[str]:
    ignored = [parse_code(name) for name in ([names] if isinstance(names, str) else names)]
    for code in set(ignored).intersection(NEVER_IGNORED):
        raise RequestError(
            f"{code.name} cannot be ignored: a pass would then mean nothing.",
            f"Leave out --ignore {code.name}.",
        )
    return list(dict.fromkeys(code.name for code in ignored))
