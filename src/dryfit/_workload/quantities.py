"""Reads numbers as people write them: 10B, 500M, 50k, 1e9, 1,000,000 or $500.

`Quantity`, `Dollars` and `Length` go in an option's annotation, after its `Field`:

    tokens: Annotated[float | str | None, Field(gt=0), Quantity, Option("The job's size.")] = None
"""
