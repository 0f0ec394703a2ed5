"""Create, run, resume, finalize and delete a study."""
