"""Claims that are not races. Each module prints its figures beside the required ones."""
