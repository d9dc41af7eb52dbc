import numpy as np
import pytest

from sdk.matching.colours import colour_histogram
from sdk.matching.geometry import GeometricMatch, coverage
from sdk.matching.verdict import is_verified


def match_on_a_label(side, inliers):
    points = np.random.default_rng(0).uniform(0, side, (inliers, 2))
    is_wide = coverage(points, (100, 100)) >= 0.05
    return GeometricMatch(np.eye(3), points, points, (100, 100), is_wide, inliers - 4)


@pytest.mark.parametrize(
    "side, inliers, appearance, verified",
    [
        (50, 30, 0.2, True),
        (50, 14, 0.2, False),  # a look-alike shares as few
        (50, 14, 3.0, True),
        (50, 900, -2.5, False),  # a reworded pack
        (21, 30, 0.2, False),
        (21, 30, 3.0, True),
        (21, 14, 9.0, False),
        (10, 60, 9.0, False),  # a logo
    ],
)
def test_fewer_or_closer_inliers_need_a_better_look(side, inliers, appearance, verified):
    assert is_verified(match_on_a_label(side, inliers), appearance) == verified


def test_an_objects_colours_count_and_its_backgrounds_do_not():
    def on(background, colour):
        picture = np.full((120, 120, 3), background, np.uint8)
        picture[45:75, 45:75] = colour
        return colour_histogram(picture)

    red = on((90, 90, 110), (200, 30, 30))
    assert (
        red @ on((100, 105, 105), (200, 30, 30))
        > 0.6
        > 0.3
        > red @ on((90, 90, 110), (30, 160, 30))
    )
