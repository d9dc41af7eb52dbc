import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from sdk._util.arrays import from_fp16


def test_every_fp16_value_is_converted_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(from_fp16(halves), halves.astype(np.float32), strict=True)


@given(arrays(np.float16, array_shapes(min_side=0, max_side=6)))
def test_fp16_arrays_of_any_shape_and_layout_are_converted(halves):
    for view in (halves, halves.T, halves[::2]):
        np.testing.assert_array_equal(from_fp16(view), view.astype(np.float32), strict=True)
