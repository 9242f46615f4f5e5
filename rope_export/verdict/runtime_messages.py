"""Makes onnxruntime's error messages readable, by taking out what only its own developers need."""

import re

# Each pattern, with what takes its place.
NOISE = (
    # The exception's class and the status code.
    (r"(?:\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : ", "onnxruntime reports: "),
    (
        r"Non-zero status code returned while running (\w+) node\. Name:'([^']*)' Status Message: ",
        r"the \1 node '\2' failed. ",
    ),
    # The file, line and signature of the C++ function that raised it.
    (r"/\S+\.(?:cc|cpp|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? ", ""),
    # The message of an excerpt names nodes that have no name.
    (r" node '' failed", " node failed"),
)


def without_runtime_noise(text: str) -> str:
    """Return the text with any message of onnxruntime in it cut down to its node and its cause."""
    if "[ONNXRuntimeError]" not in text:
        return text
    for pattern, replacement in NOISE:
        text = re.sub(pattern, replacement, text)
    return text
