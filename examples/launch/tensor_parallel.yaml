compute_environment: LOCAL_MACHINE
# Also for CPUs: with MULTI_CPU and no MPI, accelerate starts only one process.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2  # has to divide the model's heads and its KV heads
main_process_port: 0  # any that is free
