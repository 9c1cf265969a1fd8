"""Cutting a run off at one of its saves."""

import pytest

from hvp._results import checkpoints


class CutOff(BaseException):
    pass


@pytest.fixture
def saves(monkeypatch):
    """The products at each save. The run is cut off after a save once the list has None in it."""
    made, save = [], checkpoints.Checkpoint.save

    def noted(self, products, state):
        save(self, products, state)
        made.append(products)
        if None in made:
            made.remove(None)
            raise CutOff

    monkeypatch.setattr(checkpoints.Checkpoint, "save", noted)
    return made


def begin(run, saves):
    saves.append(None)
    with pytest.raises(CutOff):
        run()


def steps_in(folder):
    names = [path.name.removeprefix("products_") for path in folder.glob("products_*")]
    return [int(name) for name in names if name.isdigit()]
