"""One module for each contestant, and in it one generator for each workload that it can run.

`function(corpus, epochs, **options)` yields the batches of that many epochs. A module's `prepare`
makes, in a folder, what the others need made beforehand.
"""
