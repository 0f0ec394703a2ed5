"""Stores a user's objects as graphs, in a library's own format or as pickles, and copies them for each job."""
