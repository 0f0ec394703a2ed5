"""A user-defined network, shared by baseline.py and `sealtune tune --network`."""

from torch import nn

from plain_training import build_mlp


def build_network(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    return build_mlp([input_shape[0], 128, 128], dropout, norm)
