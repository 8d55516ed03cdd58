"""Reads the config files of trainers, and of accelerate and DeepSpeed, as a model and a workload."""
