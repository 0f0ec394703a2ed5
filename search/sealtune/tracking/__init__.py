"""MLflow: the connection, the runs of a study, logged models and the UI."""
