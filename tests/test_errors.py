"""Errors can leave a worker process."""

import importlib
import inspect
import pickle
import pkgutil

import pytest
from small_models import meta_blocks

import dryfit
from dryfit._base.errors import NewerFormat, SequenceTooShort
from dryfit._serving.capacity.starting import DoesNotStart


def error_classes():
    for found in pkgutil.walk_packages(dryfit.__path__, "dryfit."):
        if not found.name.endswith("__main__"):
            for _, value in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
                if issubclass(value, BaseException) and value.__module__ == found.name:
                    yield value


def test_every_error_survives_pickling_with_its_message_and_notes():
    result = dryfit.memory(meta_blocks(), input="256", gpu="l4")
    arguments = {NewerFormat: ("a.json", "format version 9"), dryfit.DoesNotFit: (result,)}
    arguments[SequenceTooShort] = arguments[DoesNotStart] = ("the message", 9)
    kinds = list(error_classes())
    assert {dryfit.DryfitError, *arguments} < set(kinds)
    for kind in kinds:
        error = kind(*arguments.get(kind, ("the message",)))
        error.add_note("a note")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_a_pickled_does_not_fit_keeps_its_result():
    with pytest.raises(dryfit.DoesNotFit) as raised:
        dryfit.memory(meta_blocks(), input="256", batch=2**24, gpu="l4", require_fit=True, remedies=False)
    assert pickle.loads(pickle.dumps(raised.value)).result.to_dict() == raised.value.result.to_dict()
