"""Gives tasks to SkyPilot's own parser and to each cloud's feature rules, and prints what they refuse.

It runs in SkyPilot's environment, with catalogs in HOME. It reads a JSON list of [folder, task file] from stdin.
"""

import json
import os
import socket
import sys


def refuse_network(*_):
    raise OSError("This check uses no network")


socket.socket.connect = socket.getaddrinfo = refuse_network

import sky  # noqa: E402
from sky.clouds import CloudImplementationFeatures as Features  # noqa: E402
from sky.serve import serve_utils  # noqa: E402
from sky.utils import registry  # noqa: E402


def check(path):
    task = sky.Task.from_yaml(path)
    task.validate_name()
    task.expand_and_validate_workdir()
    task.expand_and_validate_file_mounts()
    if task.service:
        serve_utils.validate_service_task(task, pool=False)
    (resources,) = task.resources
    if resources.cloud is None:
        return
    features = task.get_required_cloud_features() | resources.get_required_cloud_features()
    if autostop := resources.autostop_config:
        features |= {Features.AUTODOWN} if autostop.down else {Features.AUTOSTOP, Features.STOP}
    resources.cloud.check_features_are_supported(resources, features)


refusals = {}
for folder, path in json.load(sys.stdin):
    os.chdir(folder)
    try:
        check(path)
    except Exception as error:
        refusals[path] = repr(error)
unsupported = {
    name: [feature.name for feature in getattr(cloud, "_CLOUD_UNSUPPORTED_FEATURES", {})]
    for name, cloud in registry.CLOUD_REGISTRY.items()
}
print(json.dumps({"refusals": refusals, "unsupported": unsupported}))
