"""Real execution: exported parts, pipelines, benchmarks and recorded memory."""
