"""All that differs between releases of vLLM. No other package compares versions or spells a release number.

- `known`: which releases vguard knows, and the rule for all others.
- `features`: each change in vLLM's behaviour, as a named fact with its source.
- `table`, `flags.json` and `hints`: the flags of `vllm serve`, and what took the place of removed ones.
- `defaults`: what vLLM does where the launch leaves it the choice.
- `routes`, `metric_names` and `wording`: what a running vLLM serves, counts and says.
- `modules`: the Python modules by which vLLM's programs are recognised.
"""
