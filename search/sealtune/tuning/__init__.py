"""The study loop: Optuna proposes, workers train, finished trials are stored."""
