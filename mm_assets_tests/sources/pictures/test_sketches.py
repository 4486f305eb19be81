from PIL import Image

from mm_assets.sources.pictures.sketches import copy_gap, thumbnail_of


def test_another_colour_of_the_same_grey_is_no_copy_but_a_slight_tint_is():
    red, green, tinted = (
        thumbnail_of(Image.new("RGB", (64, 64), colour))
        for colour in ((255, 0, 0), (0, 130, 0), (250, 3, 6))
    )
    assert copy_gap(red, green) is None
    assert copy_gap(red, tinted) < 2
