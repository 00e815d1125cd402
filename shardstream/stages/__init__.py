"""The sources and stages that a Dataset is made of, one family to a file. Start with `base.py`."""
