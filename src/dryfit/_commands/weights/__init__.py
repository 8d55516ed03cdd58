"""The `weights` commands plan, pack, verify, unpack and evaluate quantized weight caches for MLC and WebLLM.

Vocabulary:
    weight   one parameter as the runtime sees it; a matrix is [N outputs, K inputs]
    part     a tensor of the checkpoint; a weight is one part, or several with their rows joined
    group    consecutive values along K that share a scale
    record   one stored array: a weight itself, or its codes, or its scales
    shard    a file of records, end to end
"""
