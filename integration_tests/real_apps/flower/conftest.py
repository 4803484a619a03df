import gc
import os
import sys

import pytest

from fedsafe_plugins.lab.offline import flower_offline

_offline = flower_offline()
_offline.__enter__()
os.environ.update(USE_TF="0", TF_CPP_MIN_LOG_LEVEL="3")


def pytest_unconfigure():
    _offline.__exit__(None, None, None)


@pytest.fixture(scope="session")
def flower(checkout):
    """The checkout, with local data in place of the hub's."""
    folder = checkout("FLOWER_DIR")
    import local_data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.load_dataset", local_data.load_dataset)
        for name, module in local_data.stand_ins().items():
            patch.setitem(sys.modules, name, module)
        yield folder


@pytest.fixture
def app(flower, tmp_path, monkeypatch):
    """`app(path, settings)` loads one of the checkout's apps."""
    from flower_app import App

    def app(path, *args, **kwargs):
        monkeypatch.syspath_prepend(flower / path)
        loaded = App(flower / path, tmp_path, *args, **kwargs)
        # Flower collects garbage after each reply, which would walk all that was imported.
        gc.freeze()
        return loaded

    return app
