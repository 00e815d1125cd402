"""Sources and stages, one family to a file. None knows of workers, ranks or checkpoints."""
