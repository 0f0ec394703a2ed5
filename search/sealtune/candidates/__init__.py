"""Candidates: the models that can be selected, tested, promoted, compared and reported."""
