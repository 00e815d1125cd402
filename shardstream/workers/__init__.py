"""An ordered parallel map over processes and shared memory. It knows nothing of datasets."""
