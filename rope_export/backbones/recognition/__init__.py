"""Recognises the RoPE in a torch model.

`by_value` finds any RoPE, by running the model. `origins` follows its tables back to the code that made them.
`by_class` needs no inputs, and says more about the modules of the few classes that it knows.
"""
