# shellcheck shell=bash
# Sourced: the variables that vLLM needs on a CPU. Without Ray, they alone keep it off the network.
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1
export VLLM_ENABLE_V1_MULTIPROCESSING=0 GLOO_SOCKET_IFNAME=lo VLLM_HOST_IP=127.0.0.1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 RAY_USAGE_STATS_ENABLED=0 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE # the install has no bytecode; without a cache every start takes twice as long
