"""The rows that learners read: stored tensors, fitted encodings and loader processes."""
