"""Training as a whole, judged on images that it has not seen."""

import pytest


@pytest.mark.slow
def test_a_retinanet_learns_to_find_the_demos_shapes_in_held_out_images(accurate):
    assert accurate.metrics["AP"] > 0.3
