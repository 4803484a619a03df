import pytest
import torch

from fedsafe_plugins import ConfigError
from fedsafe_plugins.models.classifier.head import find_head


def numbered(*shapes):
    return {str(i): torch.zeros(shape) for i, shape in enumerate(shapes)}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        pytest.param([(3, 3, 3, 32), (32,), (2304, 10), (10,)], ("2", "3", 10, True), id="keras"),
        pytest.param([(6, 8), (8,), (8, 8), (8,)], ("2", "3", 8, True), id="square"),
        pytest.param([(8,), (6, 8), (3,), (8, 3)], ("3", "2", 3, True), id="bias first"),
        pytest.param([(3, 4), (3,)], ("0", "1", 3, False), id="scikit-learn"),
        pytest.param([(8, 6), (8,), (1, 8), (1,)], ("2", "3", 2, False), id="one logit"),
        pytest.param([(8, 6), (3, 8)], ("1", None, 3, False), id="no biases"),
    ],
)
def test_unnamed_layouts(shapes, expected):
    head = find_head(numbered(*shapes), None)
    assert (head.weight, head.bias, head.classes, head.transposed) == expected


def test_the_layout_can_be_stated_but_not_against_a_bias():
    assert find_head(numbered((6, 8), (8, 3)), "1", transposed=True).classes == 3
    with pytest.raises(ConfigError, match="by its bias"):
        find_head(numbered((3, 4), (3,)), None, transposed=True)
