import gc

import pytest

from fedsafe_plugins.lab.offline import flower_offline

# Test modules import flwr, which reads its switches at that moment.
_offline = flower_offline()
_offline.__enter__()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise torch's compiler reports its frozen objects as leaks on exit.
    _offline.__exit__(None, None, None)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    # Flower collects garbage after each reply, which walks all of torch unless that is frozen.
    # It is done for each module, because earlier tests import more, such as transformers.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["message", "older"])
def api(request):
    from flower_apis import APIS

    return APIS[request.param]
