"""How vLLM's engines and workers show in the list of processes."""

# `set_process_title` in v1/engine/core.py and v1/executor/multiproc_executor.py, which 0.9.0 lacks; and Ray's actors.
ENGINE_TITLES = ("VLLM::EngineCore", "VLLM::Worker", "ray::RayWorker", "ray::DPEngineCoreActor")

# libzmq's name for its threads. In every release, engines and workers get their orders through it.
MESSAGE_THREAD = b"ZMQbg/"
