import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from margrave.core.errors import InputError
from margrave.data.augmentation import DRAWS, Augmentation


def test_each_image_gets_its_own_flip_and_crop():
    image = torch.rand(1, 2, 4, 5)
    changed = Augmentation(flip=True, crop=1).change(
        image.repeat(300, 1, 1, 1), torch.rand(300, DRAWS)
    )
    padded = F.pad(torch.cat([image, image.flip(-1)]), [1] * 4)
    views = torch.cat([padded[..., y : y + 4, x : x + 5] for y in range(3) for x in range(3)])
    assert torch.equal(changed.unique(dim=0), views.unique(dim=0))


def test_the_largest_turn_and_shift_move_whole_pixels():
    images, middle = torch.rand(1, 1, 4, 4), torch.full((1, DRAWS), 0.5)
    turned = Augmentation(rotate=90).change(images, middle.index_fill(1, torch.tensor(4), 1))
    shifted = Augmentation(shift=0.25).change(images, middle.index_fill(1, torch.tensor(5), 1))
    assert_close(turned, images.rot90(1, (2, 3)))
    assert_close(shifted, F.pad(images, (-1, 1)))


def test_reflection_fills_what_a_crop_or_a_shift_uncovers():
    images = torch.tensor([1.0, 2, 3, 4]).expand(1, 1, 4, 4)
    middle = torch.full((1, DRAWS), 0.5)
    cropped = Augmentation(crop=2, padding="reflect").change(images, torch.zeros(1, DRAWS))
    shifted = Augmentation(shift=0.5, padding="reflect").change(
        images, middle.index_fill(1, torch.tensor(5), 1)
    )
    assert_close(cropped, torch.tensor([3.0, 2, 1, 2]).expand_as(images))
    assert_close(shifted, torch.tensor([3.0, 4, 4, 3]).expand_as(images))


def test_a_crop_that_cannot_be_reflected_is_refused():
    Augmentation(crop=4).check((1, 4, 9))
    Augmentation(crop=3, padding="reflect").check((1, 4, 9))
    with pytest.raises(InputError, match=r"augment.crop=4 is more than an image"):
        Augmentation(crop=4, padding="reflect").check((1, 4, 9))


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_targets_follow_the_mixed_pixels(kind):
    images, labels = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 8, 8), torch.arange(2)
    for _ in range(10):
        augmentation = Augmentation(**{kind: 1.0}, mix_share=1)
        mixed, targets = augmentation.mix(images, labels, 2, torch.default_generator)
        assert_close(mixed.mean((1, 2, 3)), targets[:, 1])
        assert (targets.diagonal() >= 0.5).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_changes_only_the_chosen_images(channels):
    pytest.importorskip("kornia")
    images, draws = torch.rand(40, channels, 8, 8), torch.rand(40, DRAWS)
    changed = (Augmentation(rand_augment=0.5).change(images, draws) != images).flatten(1).any(1)
    assert changed.any()
    assert not changed[draws[:, 3] >= 0.5].any()
