"""Takes a prepared model through a list of recovery methods, and resumes from a checkpoint."""
