"""What the machine has: GPUs, /dev/shm, cgroup memory, ports."""
