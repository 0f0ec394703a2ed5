"""Code that the learners share: stored inputs, early stopping and export."""
