"""The options of `plan` that describe the emitted job."""

from typing import Annotated

from dryfit._base.text_file import FilePath
from dryfit._console.shared_options import OUTPUT
from dryfit._report.output import Destination
from dryfit._workload.option import Option

Emit = Annotated[Destination, Option("Write the files that run the best plan.", metavar="DIR", group=OUTPUT)]
Checkpoint = Annotated[
    FilePath | None,
    Option(
        "The weights that it starts from: a folder, a Hub id, or none for random weights.",
        default="the model's own",
        metavar="PATH_OR_ID",
        group=OUTPUT,
    ),
]
Bucket = Annotated[
    str | None, Option("Where it keeps its results, such as s3://name or gs://name.", metavar="URL", group=OUTPUT)
]
