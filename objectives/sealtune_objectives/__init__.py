"""Training, scoring and inference. Imports neither Optuna nor MLflow, and no learner ever receives a test row."""
