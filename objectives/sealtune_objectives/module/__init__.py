"""The learner for a user's `nn.Module`."""
