"""The parts of a layer. Each declares its tensors, how workers divide them, and its operations.

None imports torch, so a model can be judged and sized from its config alone.
"""
