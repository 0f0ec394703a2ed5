"""Create, resume and delete a study."""
