from itertools import chain

import pytest

import tvmrun
from tests.models import save_classifier
from tvmrun.runtime.settings import VARIABLES


@pytest.fixture(autouse=True, scope="session")
def own_environment(tmp_path_factory):
    """Keep the user's thread variables and cache out of the tests, and the tests out of that cache."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in chain.from_iterable(VARIABLES.values()):
            patch.delenv(variable, raising=False)
        patch.setenv("TVMRUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pooled_onnx(tmp_path_factory):
    """A small classifier, `input` [1, 3, 64, 64] to `logits` [1, 10], that uses the thread pool."""
    return save_classifier(tmp_path_factory.mktemp("my models") / "pooled.onnx", size=64)


@pytest.fixture(scope="session")
def pooled_artifact(pooled_onnx):
    return tvmrun.compile(pooled_onnx)
