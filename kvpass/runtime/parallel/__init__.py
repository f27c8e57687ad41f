"""Several processes on one job, over `process_group`.

For tensor parallelism, `demand` and `sharding` rewrite the plan, and `ranks` keeps them in step. For data
parallelism, `data_parallel` gives each rank the prompts that `balance` has chosen for it.
"""
