"""What the tests and the benchmarks share: the reference data, without which those that need it skip."""

import pytest

from benchmarks import reference


@pytest.fixture(scope="session")
def fixtures():
    return reference


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    try:
        return (yield)
    except reference.MissingData as missing:
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup
