"""The fitted constants stay tied to the features and the data that they were fitted with."""

import json

import pytest

from dryfit import DryfitError
from dryfit._estimate.timing import features
from dryfit._estimate.timing.constants_file import constants_text, read_constants
from dryfit._estimate.timing.features import Features
from dryfit._estimate.timing.kernel_time import fitted_constants


def shipped():
    return json.loads(json.dumps(fitted_constants()))


def test_features_come_in_the_order_of_their_names_and_none_is_left_out():
    sizes = Features("rows", "columns")
    assert sizes(columns=2, rows=1) == (1, 2)
    with pytest.raises(TypeError, match="columns"):
        sizes(rows=1)
    with pytest.raises(KeyError, match="columns"):
        sizes(rows=1, depth=2)


def test_a_new_fit_is_read_back_with_its_data():
    data = {"sha256": {"runs.csv": "ab" * 32}, "hashed_at_fit": True}
    constants = read_constants(constants_text(shipped() | {"host": {"op_seconds": 1e-6}}, data))
    assert (constants["data"], constants["host"]) == (data, {"op_seconds": 1e-6})


@pytest.mark.parametrize(("section", "key"), [("host", "op_seconds"), ("data", "sha256")])
def test_constants_cannot_be_parted_from_their_data(section, key):
    edited = shipped()
    edited[section][key] = 1
    with pytest.raises(DryfitError, match="checksum"):
        read_constants(json.dumps(edited))


@pytest.mark.parametrize(
    ("change", "told"),
    [(lambda names: names[::-1], "their order"), (lambda names: (*names[1:], "new"), "log_ops, new")],
)
def test_constants_for_other_features_are_refused(monkeypatch, change, told):
    text = json.dumps(shipped())
    monkeypatch.setitem(features.SHAPE_FEATURES, "fused", Features(*change(features.FUSED.names)))
    with pytest.raises(DryfitError, match=f"other fused features, which differ in {told}"):
        read_constants(text)


def test_weights_have_a_row_for_each_feature():
    short = shipped()
    short["kernels"]["matmul"]["direct"].pop()
    with pytest.raises(DryfitError, match="matmul weights"):
        read_constants(constants_text(short, short["data"]))
