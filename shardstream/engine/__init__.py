"""Running stages: tasks, ranks, epochs, checkpoints and whole passes."""
