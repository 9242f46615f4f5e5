"""Faults that exporters ship or could ship. Each edits one layer, and returns what it did."""

import numpy as np
from mutation.anatomy import FUSED_NORMS
from mutation.editor import SIZE_OPERATORS, attribute_of, copy_of, name_of, require, set_attribute
from mutation.oracle import context_of

COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
FUSED_ATTRIBUTES = {
    "Attention": {"is_causal": (0, 1), "scale": (0.1, 1.0), "softcap": (0.0, 3.0, 30.0)},
    "GroupQueryAttention": {
        "do_rotary": (0, 1),
        "rotary_interleaved": (0, 1),
        "smooth_softmax": (1,),
        "scale": (0.1, 1.0),
        "softcap": (0.0, 3.0, 30.0),
    },
    "RotaryEmbedding": {"interleaved": (0, 1), "rotary_embedding_dim": (4, 8)},
    **{norm: {"epsilon": (0.1, 1.0), "axis": (-2,)} for norm in FUSED_NORMS},
}


def choose_limit(editor, layer):
    """Draw a position or a length. Many are late, where short probes do not reach."""
    feeder = layer.anatomy.feeder
    longest = 1060 if feeder.takes_images else min(context_of(feeder.config), 2048)
    round_limit = editor.choose(limit for limit in (4, 16, 64, 256, 512, 1000, 1024, 2000) if limit < longest)
    return editor.choose([round_limit, editor.random.randrange(2, longest - 8)])


def is_one_token(editor, layer):
    feeder = layer.anatomy.feeder
    require(feeder.pasts)
    return editor.op("Equal", editor.size(feeder.content, 1), 1)


def scale_changed(editor, layer):
    role = editor.choose("qkv")
    node, slot = layer.edge_of(role)
    factor = editor.choose([0.25, 0.7071, 0.95, 1.05, 1.2, 2.0])
    node.input[slot] = editor.op("Mul", node.input[slot], editor.like(node.input[slot], factor))
    return f"{role} times {factor}"


def scale_changed_sometimes(editor, layer):
    node, slot = layer.edge_of("q")
    query = node.input[slot]
    limit = choose_limit(editor, layer)
    when = editor.choose(
        ["in one-token steps", f"in calls of over {limit} tokens", "in later rows of a batch"]
    )
    if "steps" in when:
        condition = is_one_token(editor, layer)
    elif "calls" in when:
        condition = editor.op("Greater", editor.size(query, layer.token_axis(query)), limit)
    else:
        condition = editor.op("Greater", editor.indices(query, 0), 0)
    node.input[slot] = editor.op("Where", condition, editor.op("Mul", query, editor.like(query, 1.3)), query)
    return f"q times 1.3 {when}"


def soft_cap_added(editor, layer):
    require(not layer.is_fused)
    product = layer.products[0]
    cap = editor.choose([3.0, 10.0, 30.0, 50.0])
    name = editor.detach(product)
    constant = editor.like(name, cap)
    squashed = editor.op("Tanh", editor.op("Div", product.output[0], constant))
    editor.define(name, editor.op("Mul", squashed, constant))
    return f"scores capped at {cap}"


def soft_cap_dropped(editor, layer):
    node = editor.choose(layer.with_type("Tanh"))
    editor.replace(node, node.input[0])
    return "the soft cap's Tanh dropped"


def hide_keys(editor, layer, is_hidden):
    """Mask further keys. `is_hidden` is given the queries' and the keys' indices."""
    node, slot = editor.choose(layer.mask_edges) if layer.is_fused else (layer.core, 0)
    name = node.input[slot]
    past = editor.op("Sub", editor.size(name, -1), editor.size(name, -2))
    queries = editor.op("Add", editor.indices(name, -2), past)
    hidden = is_hidden(queries, editor.indices(name, -1))
    if layer.anatomy.is_float(name):
        node.input[slot] = editor.op("Where", hidden, editor.like(name, -6e4), name)
    else:
        node.input[slot] = editor.op("And", editor.op("Not", hidden), name)


def window_added(editor, layer):
    window = choose_limit(editor, layer)
    if layer.core.op_type == "GroupQueryAttention":
        set_attribute(layer.core, "local_window_size", window)
    else:
        hide_keys(
            editor, layer, lambda query, key: editor.op("Greater", editor.op("Sub", query, key), window - 1)
        )
    return f"a window of {window}"


def window_changed(editor, layer):
    config = layer.anatomy.feeder.config
    window = config.get("local_attention", 0) // 2 or config.get("sliding_window")
    require(window)
    change = editor.choose([-1, 1, window, 10**6])
    if attribute_of(layer.core, "local_window_size", -1) > 0:
        set_attribute(layer.core, "local_window_size", -1 if change == 10**6 else window + change)
    else:
        scalars = layer.mask_values & layer.anatomy.constants
        sizes = ([window], [-window], [window - 1], [window + 1])
        edges = layer.edges_where(
            lambda name: name in scalars and layer.examples[name].ravel().tolist() in sizes
        )
        node, slot = editor.choose(edges)
        old = layer.examples[node.input[slot]]
        node.input[slot] = editor.constant(old + np.sign(old) * change, old.dtype)
    return f"the window of {window} changed by {change}"


def one_key_hidden(editor, layer):
    position = editor.choose([0, choose_limit(editor, layer)])

    def is_hidden(query, key):
        return editor.op("And", editor.op("Equal", key, position), editor.op("Greater", query, key))

    hide_keys(editor, layer, is_hidden)
    return f"key {position} hidden from later queries"


def made_causal(editor, layer):
    require(layer.anatomy.feeder.takes_images or "local_attention" in layer.anatomy.feeder.config)
    hide_keys(editor, layer, lambda query, key: editor.op("Greater", key, query))
    return "an encoder's layer made causal"


def causality_changed(editor, layer):
    node = editor.choose(
        node for node in layer.with_type(*COMPARISONS) if node.output[0] in layer.mask_values
    )
    change = editor.choose([-1, 1, -(10**4), 10**4])
    node.input[0] = editor.op("Add", node.input[0], editor.like(node.input[0], change))
    return f"{change} added to the left side of {name_of(node)}"


def mask_dropped(editor, layer):
    node, slot = editor.choose(layer.mask_edges)
    name = node.input[slot]
    if layer.anatomy.is_float(name):
        node.input[slot] = editor.op("Max", name, editor.like(name, editor.choose([0.0, -4.0])))
    else:
        node.input[slot] = editor.op("Or", name, editor.op("Not", name))
    return f"the mask dropped or weakened at {name_of(node)}"


def padding_ignored(editor, layer):
    edges = layer.edges_where(lambda name: name == "attention_mask")
    node, slot = editor.choose(edge for edge in edges if edge[0].op_type not in SIZE_OPERATORS)
    zeros = editor.op("Mul", "attention_mask", editor.like("attention_mask", 0))
    node.input[slot] = editor.op("Add", zeros, editor.like("attention_mask", 1))
    return f"{name_of(node)} reads a mask of ones"


def positions_changed(editor, layer):
    node, slot = editor.choose(layer.position_edges)
    name = node.input[slot]
    limit = choose_limit(editor, layer)
    bound = editor.like(name, limit)
    one = editor.like(name, 1)
    previous = editor.op("Sub", name, one)
    is_late = editor.op("Greater", name, bound)
    changes = {
        f"wrapped at {limit}": editor.op("Mod", name, bound),
        f"clamped at {limit}": editor.op("Where", is_late, bound, name),
        f"one too low after {limit}": editor.op("Where", is_late, previous, name),
        f"zero at {limit} alone": editor.op(
            "Where", editor.op("Equal", name, bound), editor.like(name, 0), name
        ),
        "halved": editor.op("Div", name, editor.like(name, 2)),
    }
    how = editor.choose(changes)
    node.input[slot] = changes[how]
    return f"positions {how} at {name_of(node)}"


def positions_of_other_rows(editor, layer):
    edges = layer.edges_where(lambda name: name == "position_ids" and layer.examples[name].ndim == 2)
    node, slot = editor.choose(edge for edge in edges if edge[0].op_type not in SIZE_OPERATORS)
    name = "position_ids"
    counted = editor.indices(name, 1)
    first_row = editor.op("Slice", name, [0], [1], [0])
    changes = {
        "taken from the first row": first_row,
        "counted anew in each call": counted,
        "shifted by the row in one-token steps": editor.op(
            "Where",
            editor.op("Equal", editor.size(name, 1), 1),
            editor.op("Add", name, editor.indices(name, 0)),
            name,
        ),
    }
    how = editor.choose(changes)
    node.input[slot] = editor.op("Expand", changes[how], editor.op("Shape", name))
    return f"positions {how}"


def rotation_skipped(editor, layer):
    limit = choose_limit(editor, layer)
    when = editor.choose(["always", "in one-token steps", f"after token {limit}", f"at token {limit}"])
    roles = editor.choose(["q", "k", "qk"])
    path = set().union(*map(layer.path_of, roles))
    edges = [(node, slot) for node, slot in layer.table_edges if node.output[0] in path]
    require(edges)
    for node, slot in edges:
        table = node.input[slot]
        if when == "always":
            condition = editor.constant(True, bool)
        elif "steps" in when:
            condition = is_one_token(editor, layer)
        else:
            comparison = "Greater" if when.startswith("after") else "Equal"
            condition = editor.op(comparison, editor.indices(table, layer.token_axis(table)), limit)
        node.input[slot] = editor.op("Where", condition, editor.like(table, layer.is_cosine(table)), table)
    return f"the rotation of {roles} skipped {when}"


def rotation_reversed(editor, layer):
    sines = [(node, slot) for node, slot in layer.table_edges if not layer.is_cosine(node.input[slot])]
    require(sines)
    for node, slot in sines:
        node.input[slot] = editor.op("Neg", node.input[slot])
    return "q and k both turn the other way"


def table_entry_changed(editor, layer):
    def is_stored_table(name):
        return name in layer.anatomy.constants and layer.is_table(name) and len(layer.examples[name]) >= 32

    node, slot = editor.choose(layer.edges_where(is_stored_table))
    table = layer.examples[node.input[slot]].copy()
    row = min(choose_limit(editor, layer), len(table) - 1)
    column = editor.choose([slice(None), editor.random.randrange(table.shape[-1])])
    table[row, ..., column] -= 1
    node.input[slot] = editor.constant(table, table.dtype)
    return f"row {row}, column {column} of a table of {name_of(node)} lowered by 1"


def frequency_changed(editor, layer):
    constants = layer.table_values & layer.anatomy.constants
    edges = layer.edges_where(lambda name: name in constants and layer.anatomy.is_float(name))
    node, slot = editor.choose(
        (node, slot) for node, slot in edges if layer.examples[node.input[slot]].size > 1
    )
    frequencies = layer.examples[node.input[slot]].copy()
    index = editor.random.randrange(frequencies.size)
    factor = editor.choose([0.0, 0.5, 0.99, 1.1])
    frequencies.flat[index] *= factor
    node.input[slot] = editor.constant(frequencies, frequencies.dtype)
    return f"element {index} of a constant of {name_of(node)} times {factor}"


def values_rotated(editor, layer):
    edges = [(node, slot) for node, slot in layer.table_edges if node.output[0] in layer.path_of("k")]
    require(edges)
    rotation = edges[0][0]
    shape = layer.examples[rotation.output[0]].shape
    path = layer.path_of("v") - layer.path_of("k")
    node, slot = editor.choose(
        layer.edges_where(lambda name: name in path and layer.examples[name].shape[:-1] == shape[:-1])
    )
    values = node.input[slot]
    if rotation.op_type == "RotaryEmbedding":
        copy = copy_of(rotation)
        copy.input[0] = values
        copy.output[0] = copy.name = editor.fresh_name()
        editor.nodes.append(copy)
        node.input[slot] = copy.output[0]
        return "v rotated like k"
    tables = {layer.is_cosine(edge.input[index]): edge.input[index] for edge, index in edges}
    require(len(tables) == 2)
    width = layer.examples[values].shape[-1]
    channels = np.arange(width) % layer.examples[tables[True]].shape[-1]
    cos = editor.op("Gather", tables[True], channels, axis=-1)
    sin = editor.op("Gather", tables[False], channels, axis=-1)
    partners = editor.op("Gather", values, np.roll(np.arange(width), width // 2), axis=-1)
    turned = editor.op("Mul", partners, editor.like(values, np.repeat([-1, 1], width // 2)))
    node.input[slot] = editor.op("Add", editor.op("Mul", values, cos), editor.op("Mul", turned, sin))
    return "v rotated like k"


def norm_dropped(editor, layer):
    def divides_by_length(node):
        name = node.input[1]
        return name in layer.anatomy.activations and layer.examples[name].shape[-1] == 1

    spelt_out = filter(divides_by_length, layer.with_type("Mul", "Div"))
    node = editor.choose([*layer.with_type(*FUSED_NORMS), *spelt_out])
    description = f"the norm at {name_of(node)} dropped, but not its weight"
    editor.replace(node, editor.op("Mul", *node.input[:2]) if node.op_type in FUSED_NORMS else node.input[0])
    return description


def norm_moved(editor, layer):
    path = layer.path_of("q")
    edges = layer.edges_where(layer.anatomy.is_learned)
    node, slot = editor.choose(
        edge for edge in edges if edge[0].output[0] in path & layer.anatomy.activations
    )
    weight = node.input[slot]
    # A rotation keeps the length, so the weight is all of the norm that its place matters to.
    node.input[slot] = editor.like(weight, np.ones_like(layer.examples[weight]))
    product, _ = layer.edge_of("q")
    product.input[0] = editor.op("Mul", product.input[0], weight)
    return "q's norm weight applied after the rotation"


def norm_added(editor, layer):
    role = editor.choose("qv")
    node, slot = layer.edge_of(role)
    name = node.input[slot]
    mean_square = editor.reduce("ReduceMean", editor.op("Mul", name, name), -1)
    length = editor.op("Sqrt", editor.op("Add", mean_square, editor.like(name, 1e-6)))
    node.input[slot] = editor.op("Div", name, length)
    return f"a norm added on {role}"


def past_edges(layer):
    edges = layer.edges_where(lambda name: name in layer.anatomy.feeder.pasts)
    return [(node, slot) for node, slot in edges if node.op_type not in SIZE_OPERATORS]


def past_miswired(editor, layer):
    node, slot = editor.choose(past_edges(layer))
    old = node.input[slot]
    node.input[slot] = editor.choose(name for name in layer.anatomy.feeder.pasts if name != old)
    return f"{node.input[slot]} read for {old}"


def past_appended(editor, layer):
    node, _ = editor.choose(edge for edge in past_edges(layer) if edge[0].op_type == "Concat")
    node.input.reverse()
    return f"new tokens put before the past at {name_of(node)}"


def present_changed(editor, layer):
    present = editor.choose(name for name in layer.anatomy.feeder.presents if name in layer.values)
    producer = editor.producers[present]
    slot = list(producer.output).index(present)
    editor.detach(producer, slot)
    whole = producer.output[slot]
    # Only the copy that leaves the graph changes, so the fault shows one call later.
    for node, index in layer.edges_where(lambda name: name == present):
        node.input[index] = whole
    limit = choose_limit(editor, layer)
    zero = editor.like(whole, 0)
    changes = {
        "reversed": editor.op("Slice", whole, [-1], [-(2**62)], [2], [-1]),
        "halved": editor.op("Mul", whole, editor.like(whole, 0.5)),
        f"zero after slot {limit}": editor.op(
            "Where", editor.op("Greater", editor.indices(whole, 2), limit), zero, whole
        ),
        "zero after one-token steps": editor.op("Where", is_one_token(editor, layer), zero, whole),
    }
    how = editor.choose(changes)
    editor.define(present, changes[how])
    return f"{present} is {how}"


def fused_attribute_changed(editor, layer):
    node = editor.choose(layer.with_type(*FUSED_ATTRIBUTES))
    name, values = editor.choose(FUSED_ATTRIBUTES[node.op_type].items())
    value = editor.choose(value for value in values if value != attribute_of(node, name, 0))
    set_attribute(node, name, value)
    return f"{name} = {value} on {name_of(node)}"


def projections_of(layer):
    """Return the projections that feed the layer, looking past their biases."""
    anatomy = layer.anatomy
    nodes = [anatomy.producers[name] for name in layer.values & anatomy.projected]
    names = {name for node in nodes for name in (node.input if node.op_type == "Add" else node.output)}
    return [node for node in anatomy.projections if node.output[0] in names]


def weight_changed(editor, layer):
    matrices = [(node, 1) for node in projections_of(layer)]
    node, slot = editor.choose(matrices + layer.edges_where(layer.anatomy.is_learned))
    weight = layer.examples[node.input[slot]]
    node.input[slot] = editor.constant(np.flip(weight, -1), weight.dtype)
    return f"the weight of {name_of(node)} reversed"


def projections_exchanged(editor, layer):
    first = editor.choose(projections_of(layer))
    shape = layer.examples[first.input[1]].shape
    others = [node for node in projections_of(layer) if node is not first]
    second = editor.choose(node for node in others if layer.examples[node.input[1]].shape == shape)
    first.input[1], second.input[1] = second.input[1], first.input[1]
    return f"the weights of {name_of(first)} and {name_of(second)} exchanged"


WEIGHT_FAULTS = [weight_changed, projections_exchanged]
FAULTS = [
    scale_changed,
    scale_changed_sometimes,
    soft_cap_added,
    soft_cap_dropped,
    window_added,
    window_changed,
    one_key_hidden,
    made_causal,
    causality_changed,
    mask_dropped,
    padding_ignored,
    positions_changed,
    positions_of_other_rows,
    rotation_skipped,
    rotation_reversed,
    table_entry_changed,
    frequency_changed,
    values_rotated,
    norm_dropped,
    norm_moved,
    norm_added,
    past_miswired,
    past_appended,
    present_changed,
    fused_attribute_changed,
    *WEIGHT_FAULTS,
]
