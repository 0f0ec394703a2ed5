"""Two custom networks for windows of shape (steps, channels). Pass either as `network=`.

They receive the windows unchanged. Add `standardise=True` if the channels have different scales.
"""

from torch import Tensor, nn

WIDTH = 32


def _build_norm(kind: str) -> nn.Module:
    """Return a normalization layer for inputs of shape (rows, channels, ...)."""
    return {"batch": nn.BatchNorm1d(WIDTH), "layer": nn.GroupNorm(1, WIDTH), "none": nn.Identity()}[kind]


class Cnn(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv1d(input_shape[1], WIDTH, 5, padding=2),
            _build_norm(norm),
            nn.ReLU(),
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(WIDTH, n_outputs))

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.convolutions(windows.transpose(1, 2)).amax(dim=2))


class Lstm(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__()
        self.recurrent = nn.LSTM(input_shape[1], WIDTH, batch_first=True)
        self.head = nn.Sequential(_build_norm(norm), nn.Dropout(dropout), nn.Linear(WIDTH, n_outputs))

    def forward(self, windows: Tensor) -> Tensor:
        states, _ = self.recurrent(windows)
        return self.head(states.amax(dim=1))
