"""What a log says about the course of one start, apart from its errors. Data."""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Lines that each new `vllm serve` prints once, so a repeat begins another start.
BANNER = re.compile(r"(vLLM API server version|non-default args:|args: Namespace\(|[ █▄▀]+version \d+\.\d)")
# Also printed by the processes that it spawns.
EARLY = _any(r"Automatically detected platform")
ENGINE_INIT = _any(r"Initializing an? (?:V\d )?LLM engine")

# The stage that each line opens. None: the start moves on, in the same stage.
STAGES: tuple[tuple[str | None, str], ...] = (
    ("starting the engine", ENGINE_INIT.pattern),
    ("waiting for Ray", r"No current placement group found|Connecting to existing Ray cluster"),
    ("starting the engine", r"world_size=\d+ rank=|rank \d+ in world size|vLLM is using nccl"),
    ("downloading", r"Downloading |Fetching \d+ files|\S+\.(?:safetensors|bin|gguf|pt|pth): +\d+%"),
    (
        "loading weights",
        r"Starting to load model|Loading model from scratch|Time spent downloading weights|Loading weights took"
        r"|Loading \w+ (?:checkpoint|using|shards)|Loading checkpoint shards|Prefetching checkpoint files",
    ),
    (
        "compiling",
        r"(?:\[\w+\] )?(?:Dynamo bytecode transform|Using cache directory: |Compiling a graph|Cache the graph"
        r"|Starting torch\.compile|Directly load )",
    ),
    (
        "profiling memory",
        r"Model loading took|Loading model weights took|(?:\[\w+\] )?torch\.compile (?:takes|took)"
        r"|Encoder cache will be initialized|Profiling CUDA graph memory",
    ),
    ("capturing graphs", r"Capturing (?:CUDA ?graph|cudagraph|\w+ CUDA graph)"),
    (
        "warming up",
        r"Available KV cache memory|(?:\w+ )?KV cache size|Memory profiling takes|# \w+ blocks: |Warming up"
        r"|Compile and warming up|Graph capturing finished|DeepGemm|DeepGEMM warmup",
    ),
    ("starting the server", r"init engine \(profile|Starting vLLM (?:API )?server|Started server process"),
    (None, r"Resolved architecture|Using max model len|Chunked prefill is enabled|This model supports multiple"),
)
STAGE = _any(*(f"({pattern})" for _, pattern in STAGES))
PROGRESS_BAR = re.compile(r"(?<!\d)\d{1,3}%(?:\|[^|]*\|| Completed \|) *([\d.]+\w?)/")
READY = _any(r"Application startup complete", r"Uvicorn running on", r"Server is ready to accept requests")
HEADLESS = _any(r"Launching .* headless")
HEADLESS_READY = _any(r"init engine \(profile")  # a rank that has only workers never says that it is up

HTTP_STOPS = "Shutting down"  # said after a crash too, so it means a stop only if it comes first
CTRL_C = _any(r"KeyboardInterrupt|\^C")
ENGINE_SIGNALLED = _any(r"\[shutdown\] EngineCore: trigger received signal")
KILLS_ITS_OWN = _any(r"\[shutdown\] Process manager: force killing")
STOP_ASKED = _any(
    r"Shutting down(?:$| FastAPI HTTP server| vLLM gRPC server)",
    r"\[shutdown\] API server: shutdown triggered",
    ENGINE_SIGNALLED.pattern,
    r"(?:DPSupervisor r|R)eceived (?:shutdown signal|signal (?:2|15)\b|(?:signal )?SIG(?:TERM|INT))",
    CTRL_C.pattern,
    r"Stopping \S*(?i:vllm|vguard)\S*(?: .*)?\.\.\.$",  # systemd
    r"Gracefully stopping",  # Docker Compose
    r"slurmstepd\S* error: \*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT",
)

# The traceback that follows ends the engine.
FATAL_HEADING = _any(
    r"EngineCore (?:encountered a fatal error|failed to start|hit an exception)",
    r"WorkerProc failed",
    r"RayWorkerProc failed",
    r"AsyncLLM output_handler failed",
    r"Engine background task failed",
    r"Exception occurred while running API servers",
    r"Process (?:EngineCore|SpawnProcess|VllmWorker|Worker|ApiServer|APIServer)[\w:-]*:$",
    r"Exception in thread .*\((?:process_(?:in|out)put_sockets?|\w*busy_loop)\)",
    r"terminate called ",
    r"Application startup failed",
    r"\[Errno \d+\] error while attempting to bind",
)
ENGINE_HEADING = _any(
    r"WorkerProc hit an exception", r"Exception in worker ", r"Error executing method", r"Error getting async model"
)
# A call from the API failed, and the engine goes on. After a failed wake-up it cannot.
CALL_FAILED = _any(r"Invocation of (?!wake_up)\w+ method failed")
REQUEST_HEADING = _any(
    CALL_FAILED.pattern,
    r"Exception in ASGI application",
    r"Error in (?:preprocessing|(?:chat )?completion|applying chat|extracting tool|\w+ stream generator)",
    r"Unexpected error pre-processing request",
    r"An error occurred in `\w+` while applying chat template",
    r"Request \S+ failed",
    r"Failed to (?:advance FSM|compile (?:the )?grammar|load (?:LoRA|lora))",
)
# vLLM reports these, with a traceback, and carries on.
HARMLESS_HEADING = _any(
    r"Module \S+ was found but failed to import",
    r"Exception ignored (?:in|on|while)",
    r"Exception in thread .*\(_report_usage",
    r"NVLink detection",
    r"Error saving model info cache",
    r"Failed to load plugin",
    r"--- Logging error ---",
    r"Error accepting a connection",
)
# Logged at the error level, but never the cause of a failure.
HARMLESS_LINE = _any(
    r"Failed to import (?:Triton|from vllm\._)",
    r"Triton is installed but",
    r"Cannot use FA version",
    r"Error retrieving safetensors",
    r"Dumping (?:input data|scheduler)",
)
# What vguard itself concluded, in a log that it supervised. `report.console.incident_lines` writes this line.
VGUARD_CAUSE = re.compile(r"vguard: cause: (?P<cause>\w+)[^:]*: (?P<summary>.*)")

# Lines that report a dead process without giving the cause.
DEATH = _any(
    r"(?:[\w.]+\.)?(?:MQ|Async)?EngineDeadError\b",
    r"(?:RuntimeError: )?Engine core proc(?:ess)? \S+ died",
    r"\[shutdown\] MPClient: engine core exited unexpectedly",
    r"(?:\w+: )?(?:Engine core initialization failed|Engine process failed to start|WorkerProc initialization failed)",
    r"RuntimeError: (?:Executor failed|Frontend process failed|One or more workers failed|Engine process .{0,30}died)",
    r"RuntimeError\('Engine process .{0,30}died",
    r"Engine (?:loop has died|process .{0,30}died)",
    r"RuntimeError: Engine loop has died",
    r"RuntimeError: Process \S+ \(PID: \d+\) died",
    r"(?:\w+ g|G)ot fatal signal from worker processes",
    r"\w+ (?:is already dead|has failed), terminating server process",
    r"Worker proc \S+ died unexpectedly",
    r"Worker \S+ pid \d+ died",
    r"RayWorkerProc rank=.{0,60} died unexpectedly",
)
# Exceptions that only ever follow from something else.
ECHO = _any(
    r"RuntimeError: cancelled",
    r"(?:[\w.]+\.)?(?:CancelledError|SystemExit|KeyboardInterrupt|GeneratorExit|EngineGenerateError|ExceptionGroup)\b",
    r"(?:[\w.]+\.)?(?:BrokenPipeError|ConnectionResetError|ContextTerminated|MQClientClosedError|ChildFailedError|Again|Empty)\b",
    r"(?:[\w.]+\.)?ZMQError: (?:Socket operation on non-socket|Context was terminated|Operation cannot be)",
    r"RuntimeError: (?:Event loop is closed|Event loop stopped|worker died|CUDA error: driver shutting down)",
    r"EOFError$",
    r"ChildProcessError: worker died",
)
# The kernel names the process that it killed, or whose kernel faulted.
OTHER_PROGRAM = _any(r"(?:Kill(?:ed)? process \d+ \(|,task=|, name=)(?!(?i:vllm)|python|ray::|pt_|<unknown>)\w")
RAY_LOSS = _any(r"The node with", r"A worker died", r"Raylet is")
# One process has waited a minute for another. Common during a compile.
SLOW_PEER = _any(r"No available (?:shared memory broadcast )?block found in")

# Frames, as `path:function`. An exception that reached one of these ended its process.
FATAL_FRAME = _any(
    r":(?:run_engine_core|run_busy_loop|run_engine_loop|run_mp_engine|worker_main|process_input_sockets?)$",
    r":(?:run_server|run_server_worker|run_headless|run_multi_api_server|build_async_engine_client\w*)$",
    r"/bin/vllm:<module>$",
    r":(?:create_engine_config|create_model_config|from_vllm_config|from_engine_args|make_async_mp_client)$",
    r":(?:create_server_socket|setup_server|wait_for_engine_startup|init_app_state)$",
    r"entrypoints/cli/(?:main|serve)\.py:",
    r"(?:api_server|__main__)\.py:<module>$",
)
ENGINE_FRAME = _any(
    r"vllm/(?:v1/)?(?:worker|executor|core|attention|spec_decode)/",
    r"vllm/v1/engine/core\.py:(?!preprocess_add_request)",
    r":(?:execute_model\w*|engine_step)$",
)
REQUEST_FRAME = _any(r"/(?:starlette|fastapi|uvicorn/protocols)/", r"entrypoints/.*(?:serving\w*|api_router)\.py:")
ENGINE_PROCESS = _any(r"EngineCore|Worker|rank\d")
ENGINE_SOURCES = ("[core.py:", "[engine.py:", "[multiproc_executor.py:", "[dump_input.py:")  # that log its crashes
REQUEST_SOURCE = _any(
    r"serving|chat_utils|api_router|tool_parser|protocol|exception_handl|server_utils|backend_\w+\.py"
)
HARMLESS_FRAME = _any(
    r":(?:_has_module|__del__|_report_usage\w*|_report_continuous_usage|_exitfunc)$", r"/resource_tracker\.py:"
)
STARTUP_FRAME = _any(
    r":(?:load_model|load_weights|init_device|init_worker|_init_executor|profile_run|capture_model)$",
    r":(?:determine_available_memory|determine_num_available_blocks|_initialize_kv_caches|compile_or_warm_up_model)$",
    r":(?:create_engine_config|create_model_config|build_async_engine_client\w*|from_vllm_config|from_engine_args)$",
    r":(?:wait_for_engine_startup|wait_for_ready|setup_server|create_server_socket|init_app_state)$",
    r"/(?:v1/engine/core|engine/llm_engine)\.py:__init__$",
    r"vllm/__init__\.py:<module>$",
)
SERVING_FRAME = _any(r":(?:run_busy_loop|run_engine_loop|_process_engine_step|step\w*|output_handler|schedule)$")
SERVING_WORDS = _any(r"encountered a fatal error|output_handler failed|EngineDeadError|shutting down client")
TOP_FRAME = _any(r"(?:/bin/vllm|api_server\.py|__main__\.py|cli/main\.py):<module>$")
STARTUP_WORDS = _any(r"failed to start|initialization failed|startup failed")

# A word that the line must hold, and a pattern whose groups are named after the fields of `LoggedFigures`.
_COUNT = r"\d[\d,]{0,14}"
_GIB = r"-?\d{1,6}(?:\.\d{1,9})?"
FIGURES: tuple[tuple[str, str], ...] = (
    ("Chunked prefill", rf"^Chunked prefill is enabled with max_num_batched_tokens=(?P<batched_tokens>{_COUNT})"),
    ("Using max model len", rf"^Using max model len (?P<max_model_len>{_COUNT})"),
    ("LLM engine", rf"^Initializing .*?\bmax_seq_len=(?P<max_model_len>{_COUNT})"),
    ("max_model_len", rf"max_model_len(?:: reduced)? from \d+ to (?P<max_model_len>{_COUNT})"),
    (
        "Auto-fit",
        rf"^Auto-fit max_model_len: (?:.*max_model_len=|full model context length )(?P<max_model_len>{_COUNT})",
    ),
    ("Maximum concurrency", rf"Maximum concurrency for (?P<max_model_len>{_COUNT}) tokens"),
    (" took ", rf"^(?:Model loading|Loading model weights) took (?P<weights_gib>{_GIB}) ?Gi?B"),
    ("Encoder cache will", rf"^Encoder cache will be initialized with a budget of (?P<encoder_tokens>{_COUNT})"),
    ("KV cache memory", rf"^Available KV cache memory: (?P<kv_gib>{_GIB}) GiB"),
    ("KV cache memory", rf"available KV cache memory \((?P<kv_gib>{_GIB}) GiB"),
    ("Extended KV cache", rf"^Extended KV cache to \d+ blocks \((?P<kv_gib>{_GIB}) GiB"),
    ("reserved for KV Cache", rf"reserved for KV Cache is (?P<kv_gib>{_GIB}) ?GiB"),
    ("KV cache size", rf"^(?:\w+ )?KV cache size: (?P<kv_tokens>{_COUNT}) tokens"),
    ("stored in KV cache", rf"stored in KV cache \((?P<kv_tokens>(?P<estimated_max_len>{_COUNT}))\)"),
    ("estimated maximum", rf"estimated maximum model length is (?P<estimated_max_len>{_COUNT})"),
    ("total capac", rf"^(?!Dumping ).*?total capaci?ty of (?P<gpu_gib>{_GIB}) GiB"),
    ("lower max_num_seqs", rf"lower max_num_seqs to at most (?P<mamba_max_seqs>{_COUNT})"),
    ("Dumping scheduler", rf"total_num_scheduled_tokens=(?P<peak_batched_tokens>{_COUNT})"),
    ("SchedulerStats(", rf"^Dumping scheduler stats: .*?num_running_reqs=(?P<peak_seqs>{_COUNT})"),
    ("max_tokens_per_mm_item", rf"max_tokens_per_mm_item \((?P<item_tokens>{_COUNT})\)"),
    (
        "Expected there to be",
        rf"corresponding to \d+ (?P<item_modality>\w{{1,20}}) (?:data )?items, but \w+ found (?P<items_found>{_COUNT})",
    ),
)
