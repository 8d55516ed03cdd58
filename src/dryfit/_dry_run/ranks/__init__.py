"""Runs one rank of a script that uses several GPUs. The other ranks are taken to do the same as this one.

These files replace private parts of torch.distributed, so a new torch release may break them.
"""
