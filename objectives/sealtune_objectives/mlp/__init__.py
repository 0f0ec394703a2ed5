"""The built-in MLP. Many networks train as one batched computation, each in a slot: an index along axis 0.

Shapes: activations are `[slot, feature, row]`, weights `[slot, out, in]`, and per-slot scalars `[slot, 1, 1]`.
"""
