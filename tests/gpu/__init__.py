"""What only a GPU can prove. `scripts/test.sh --gpu` runs it; the other suites rehearse it on a made-up GPU.

VGUARD_TEST_PYTHON   the Python that has PyTorch, and perhaps vLLM; by default one is looked for on PATH
VGUARD_TEST_MODEL    a model for vLLM, as a folder or from the Hugging Face cache; by default, tiny random weights
"""
