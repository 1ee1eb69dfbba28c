"""What the machine has: GPUs, /dev/shm, cgroup memory, ports. The keeper needs this file to import nothing."""
