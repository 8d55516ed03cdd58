"""What SkyPilot 0.14 can do with a finished machine, with buckets and with ports in each cloud, from `sky/clouds/`."""

CANNOT_STOP = frozenset(
    {"cudo", "fluidstack", "hyperbolic", "lambda", "primeintellect", "runpod", "shadeform", "verda", "yotta"}
)
CANNOT_REMOVE_ITSELF = frozenset({"hyperbolic", "primeintellect", "verda", "yotta"})
CANNOT_MOUNT = frozenset({"hyperbolic", "runpod", "seeweb", "shadeform", "vast", "verda", "yotta"})
CANNOT_OPEN_PORTS = frozenset({"hyperbolic", "ibm", "mithril", "verda"})
OWN_STORES = {"aws": "s3", "gcp": "gcs", "azure": "azure"}  # which need no credentials beyond the cloud's
