"""What a PyTorch model will cost before you rent the GPU."""

from dryfit._api.catalog import hardware, models
from dryfit._api.counting import profile, register_flops, trace
from dryfit._api.fitting import DoesNotFit, memory
from dryfit._record.errors import DryfitError
