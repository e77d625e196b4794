"""A damaged or hostile file gives a named error: never a crash, a hang or a wrong model."""

import hashlib
import json
from functools import cache
from pathlib import Path

import gpflow
import numpy as np
import pytest
from deploy_cases import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import gpflow_modular as gm

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = "module", "model", "meta"
ROWS = np.array([[1.0, 2.0], [0.5, 0.1]])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@cache
def whole(kind):
    return (FIXTURES / f"v1-{kind}.gpm").read_bytes()


def opened(kind):
    """A file's header, with its content parsed, and the bytes of its numbers."""
    data = whole(kind)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"]["content"] = json.loads(header["__metadata__"]["content"])
    return header, data[end:]


def sealed(header, numbers, content=None):
    """A file with a valid checksum, written from the format's description."""
    own = header["__metadata__"]
    own = own | {"checksum": "0" * 64, "content": content or json.dumps(own["content"])}
    text = json.dumps(header | {"__metadata__": own}, separators=(",", ":")).encode()
    blank = len(text).to_bytes(8, "little") + text + numbers
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "suspect.gpm"

    def load(data):
        path.write_bytes(data)
        return gm.load(path)

    return load


def refused(cause=""):
    return pytest.raises(gm.FileFormatError, match=f"suspect.gpm.*{cause}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_sealed_again_is_the_same_model(load, kind):
    assert_same(load(sealed(*opened(kind))).predict_y(ROWS), load(whole(kind)).predict_y(ROWS), 0)


@seeded
@given(st.sampled_from(KINDS), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_changed_byte_is_refused(load, kind, where, change):
    data = bytearray(whole(kind))
    data[int(where * len(data))] ^= change
    with refused():
        load(data)


@seeded
@given(st.sampled_from(KINDS), st.floats(0, 1), st.integers(0, 10**5), st.binary(max_size=20))
def test_a_cut_or_spliced_file_is_refused(load, kind, where, length, patch):
    start = int(where * len(whole(kind)))
    data = whole(kind)[:start] + patch + whole(kind)[start + length :]
    with refused():
        load(data if data != whole(kind) else data[:-1])


def places(item):
    """Every container and key below some JSON."""
    if isinstance(item, dict | list):
        for key in list(item) if isinstance(item, dict) else range(len(item)):
            yield item, key
            yield from places(item[key])


ODD_VALUES = [None, True, -1, 0, 3, 10**9, 1e308, float("nan"), "", "os.system", [], {}, [[0]]]


@settings(seeded, max_examples=300)
@given(st.sampled_from(KINDS), st.randoms(use_true_random=True))
def test_edited_content_is_refused_or_gives_a_model_that_works(load, kind, random):
    header, numbers = opened(kind)
    spots = list(places(header["__metadata__"]["content"]))
    (container, key), (other, other_key) = random.choices(spots, k=2)
    if random.random() < 0.2:
        del container[key]
    else:
        copied = json.loads(json.dumps(other[other_key]))
        container[key] = random.choice([*ODD_VALUES, copied, copied])
    try:
        model = load(sealed(header, numbers))
    except (gm.FileFormatError, gm.UnregisteredClassError) as error:
        assert "suspect.gpm" in str(error)
        return
    assert np.isfinite(model.predict_y(ROWS)).all() and repr(model) and model._repr_html_()
    assert isinstance(model.kernel, gpflow.kernels.Kernel)


def test_a_header_past_the_limit_is_refused(load):
    with refused("64 MB of header"):
        load(((64 << 20) + 1).to_bytes(8, "little") + b"{}")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "suspect.gpm", "wb") as file:
        file.write(whole("module"))
        file.truncate((4 << 30) + 1)  # sparse: it takes no room
    with refused("4 GB"):
        gm.load(tmp_path / "suspect.gpm")


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("content", ['{"record":%s,"trees":[]}', '{"record":0,"trees":[%s]}'])
def test_nesting_past_the_limit_is_refused(load, depth, content):
    with refused("limit of 100 levels"):
        load(sealed(*opened("module"), content % ("[" * (depth + 1) + "]" * (depth + 1))))


def test_a_tree_past_the_limit_is_refused(load):
    with refused("limit of 100000 parts"):
        load(sealed(*opened("module"), json.dumps({"record": 0, "trees": [[0] * 100_001]})))


def test_an_array_larger_than_the_file_is_refused(load):
    header, numbers = opened("module")
    header["__metadata__"]["content"]["record"]["sites"][0][0]["array"][1:] = 10**9, 10**9
    with refused():
        load(sealed(header, numbers))


def test_a_quadrature_past_the_limit_is_refused(load):
    header, numbers = opened("meta")
    for container, key in places(header):
        if key == "n_gh":
            container[key] = 10**6
    with refused("quadrature is past the limit"):
        load(sealed(header, numbers))


def test_a_count_that_would_make_a_huge_array_is_refused(load):
    header, numbers = opened("module")
    ordinal = {"class": "gpflow.likelihoods.Ordinal", "fields": {"num_bins": 10**9}}
    header["__metadata__"]["content"]["trees"][0][2] = ordinal
    with refused("num_bins is past the limit"):
        load(sealed(header, numbers))


def test_numbers_that_are_not_finite_are_refused(load):
    header, numbers = opened("module")
    with refused("not finite"):
        load(sealed(header, numbers[:-8] + np.float64("nan").tobytes()))


def test_nothing_is_imported_by_a_name_in_a_file(load):
    header, numbers = opened("module")
    header["__metadata__"]["content"]["trees"][0][0]["class"] = "subprocess.Popen"
    with pytest.raises(gm.UnregisteredClassError, match="subprocess.Popen"):
        load(sealed(header, numbers))
