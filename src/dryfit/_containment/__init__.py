"""Keeps a dry run from harming anything: its files go to a scratch layer, and its processes end with it.

`layer.py` and `process.py` are for the parent. `startup.py` turns the layer on in each of the script's processes, so it
and all that it imports use only the cheap parts of the standard library.
"""
