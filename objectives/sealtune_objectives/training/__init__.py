"""Code that the learners share: early stopping, curves, checkpoints and the sequential trainer."""
