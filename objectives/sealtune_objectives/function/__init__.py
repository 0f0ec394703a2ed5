"""The learner for a user's fit function. The two baselines are fit functions too."""
