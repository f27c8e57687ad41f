compute_environment: LOCAL_MACHINE
# One process uses all the devices.
distributed_type: "NO"
num_machines: 1
num_processes: 1
