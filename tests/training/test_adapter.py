"""The layer that is fitted to a user's objects."""

import pytest
import torch

from training.delg.adapter import Adapter

CENTRES = torch.cartesian_prod(*[(torch.arange(8) + 0.5) / 8] * 2)
MIDDLE, BESIDE_IT = 27, 28


def started(maps):
    torch.manual_seed(0)
    adapter = Adapter(4, maps.shape[2])
    adapter.choose_parts(maps, CENTRES)
    return adapter


def random_maps(count, seed):
    return torch.randn(count, 64, 160, generator=torch.Generator().manual_seed(seed))


def test_one_cell_of_a_known_object_is_seen_in_new_surroundings_and_in_another_place():
    known, other, vector = random_maps(12, 0), random_maps(1, 1), torch.zeros(1, 4)
    adapter, with_part = started(known), other.clone()
    with_part[0, BESIDE_IT] = known[3, MIDDLE]
    own, before, after = (
        adapter.features(vector, x, CENTRES)[0, -2048:].numpy()
        for x in (known[3:4], other, with_part)
    )
    part = (after - before).argmax()
    assert after[part] == pytest.approx(own[part], abs=1e-4) and after[part] > 2 * before[part]


@pytest.mark.parametrize("maps", [random_maps(2, 0), random_maps(1, 0).expand(8, -1, -1)])
def test_it_starts_as_the_identity_even_from_few_or_identical_photos(maps):
    adapter, vector = started(maps), torch.eye(4)[:1]
    assert torch.equal(adapter(adapter.features(vector, random_maps(1, 1), CENTRES)), vector)
