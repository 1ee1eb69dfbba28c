from types import SimpleNamespace

import torch
import torch.nn.functional as F


class Builder:
    """Describes a step as one (start, end, blocks, length) for each request."""

    reorder_batch_threshold = None
    cudagraph_support = SimpleNamespace(value=0)  # never

    def __init__(self, first, *_, **__):
        self.runner = first  # from 0.10 this is not the runner, and `build` is given all it needs

    def reorder_batch(self, *_):
        return False

    def build(self, num_reqs=None, common_attn_metadata=None, **_):
        if num_reqs is None:
            step = common_attn_metadata
            starts, lengths, table = step.query_start_loc_cpu, step.seq_lens_cpu, step.block_table_tensor
        else:
            runner = self.runner
            starts, lengths = runner.query_start_loc_cpu, runner.seq_lens_cpu[:num_reqs]
            table = runner.input_batch.block_table
            table = getattr(table, "block_tables", [table])[0].get_cpu_tensor()
        starts = starts[: len(lengths) + 1]
        columns = (starts.tolist(), starts[1:].tolist(), table[: len(lengths)].long(), lengths.tolist())
        requests = list(zip(*columns, strict=False))
        return SimpleNamespace(requests=requests, query_start_loc=starts)  # 0.8.1 reads the latter


class Impl:
    def __init__(self, _heads, _head_size, scale, *_, **__):
        self.scale = scale

    def process_weights_after_loading(self, _dtype):
        pass

    def forward(self, _layer, query, key, value, cache, step, output, **_):
        output.zero_()
        for start, end, blocks, length in step.requests if step else ():
            size, positions = cache.shape[2], torch.arange(length)
            slots = blocks[positions // size] * size + positions % size
            keys, values = cache.flatten(1, 2)
            cached = length - (end - start)
            keys[slots[cached:]], values[slots[cached:]] = key[start:end], value[start:end]
            q, k, v = (t.transpose(0, 1)[None] for t in (query[start:end], keys[slots], values[slots]))
            mask = positions <= positions[cached:, None]
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale, enable_gqa=True)
            output[start:end] = out[0].transpose(0, 1)
        return output


class Backend:
    accept_output_buffer = True

    @staticmethod
    def get_name():
        return "PLAIN_TORCH"

    @classmethod
    def full_cls_name(cls):
        return __name__, cls.__name__

    @staticmethod
    def use_cascade_attention(**_):
        return False

    @staticmethod
    def get_impl_cls():
        return Impl

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size):
        return 2, blocks, block_size, heads, head_size
