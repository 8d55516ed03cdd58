"""Pipeline parallelism: where to cut a model, and what the stages cost under a schedule.

A cut stands before a module. A piece is the part of the model between two neighbouring candidate cuts. A chunk is a run
of consecutive pieces. A stage is one rank of the pipeline: it runs one chunk, or several under interleaving.
"""
