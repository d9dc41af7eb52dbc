import numpy as np
import pytest
from PIL import Image

from sdk.images import load_photo
from sdk.local import STORED_SAMPLING, root_sift


@pytest.mark.parametrize("sampling", [1, STORED_SAMPLING])
def test_a_point_has_the_place_and_size_of_its_blob_in_the_photo(sampling):
    rng, offsets, sizes = np.random.default_rng(0), [], []
    for _ in range(30):
        size, radius = rng.integers(90, 200, 2), rng.uniform(2, 6)
        centre = rng.uniform(0.3, 0.7, 2) * size
        y, x = np.mgrid[: size[1], : size[0]] + 0.5
        blob = 40 + 180 * np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * radius**2))
        found = root_sift(load_photo(Image.fromarray(blob.round().astype(np.uint8))), 1, sampling)
        offsets += list(found.positions - centre)
        sizes += list(np.exp(found.frames[:, 1]) / radius)
    # By quantiles, since SIFT can lose a blob that lies just between two samples.
    assert len(offsets) > 25 and np.quantile(np.abs(offsets), 0.9) < 0.1
    # Its size is twice the smaller blur of the two whose difference peaks there.
    assert np.median(sizes) == pytest.approx(2 / 2 ** (1 / 6), rel=0.05)
