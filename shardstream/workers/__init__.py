"""An ordered parallel map over processes and shared memory. It knows nothing of datasets.

The "trainer" is the process that owns the pool. A "job" is the function that every worker runs, and
a "task" is one argument for it, which gives any number of results. Start with `pool.py`.

A task goes from `pool` through `dispatcher`, `backlog` and `task_queue` to a `worker`. Its results
come back through `outbox` and `inbox`, and are announced on that worker's `channel`.
`process` starts the workers, through a `fork_server` if the job needs slow `libraries`.
"""
