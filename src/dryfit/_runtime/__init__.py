"""Real execution that several commands share: devices, passes and pipelines."""
