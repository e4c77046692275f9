import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from frameworks import apart


@pytest.fixture(scope="module", autouse=True)
def process(request, tmp_path_factory):
    """Has the file's `ENVIRONMENT`, and an instance of its own."""
    variables = {"LOCALNEURON_HOME": str(tmp_path_factory.mktemp("home")), **request.module.ENVIRONMENT}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), apart.start, (variables,)) as pool:
        yield pool


def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    arguments = {name: given[name] for name in inspect.signature(pyfuncitem.function).parameters}
    future = given["process"].submit(apart.run, str(pyfuncitem.path), pyfuncitem.originalname, arguments)
    if failure := future.result():
        pytest.fail(failure, pytrace=False)
    return True
