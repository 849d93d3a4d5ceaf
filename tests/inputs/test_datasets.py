import random

import numpy as np
import pytest
from PIL import Image

import flatness
from flatness import limits
from flatness.inputs.checkpoints import checkpoint_format
from flatness.inputs.datasets.sources import open_for
from flatness.schema.settings import Settings
from tests.inputs.forms import FORMS, archive, encoded, folders, npz, parquet
from tests.material import refused


@pytest.fixture
def few(fashion):
    return fashion[0][:40], fashion[1][:40]


@pytest.fixture
def sample_of(tmp_path):
    def read(content, **options):
        (tmp_path / "upload").write_bytes(content)
        split, settings = open_for(tmp_path / "upload", Settings, options)
        return split.sample(settings)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_the_same_images_are_the_same_sample_in_every_form(sample_of, few, form):
    expected, found = sample_of(npz(x=few[0], y=few[1])), sample_of(FORMS[form](*few))
    assert found.sha256 == expected.sha256
    assert np.array_equal(found.images, expected.images)
    assert np.array_equal(found.labels, expected.labels)


def test_the_same_images_give_the_same_figures(tmp_path, late, few):
    (tmp_path / "images.zip").write_bytes(FORMS["mixed modes"](*few))
    first, second = (flatness.measure(late, data, epsilon=0.1) for data in (few, tmp_path / "images.zip"))
    assert first.result.model_dump(exclude={"cost"}) == second.result.model_dump(exclude={"cost"})


def test_colour_images_keep_their_channels_in_order(sample_of):
    x, y = np.random.default_rng(0).integers(0, 256, (6, 3, 5, 7), np.uint8), np.array([0, 1, 0, 1, 1, 0])
    forms = (npz(x=x.transpose(0, 2, 3, 1), y=y), parquet(x, y), archive(folders(x, y, modes=("RGB", "RGBA"))))
    assert {sample_of(form).sha256 for form in forms} == {sample_of(npz(x=x, y=y)).sha256}


def test_a_shuffled_file_gives_its_first_examples_and_its_last_held_out(sample_of, few):
    content = npz(x=few[0], y=few[1])
    assert sorted(sample_of(content, examples=10).positions) == list(range(10))
    assert sorted(sample_of(content, examples=10, held_out=True).positions) == list(range(30, 40))


def test_a_file_sorted_by_class_gives_a_fair_sample_and_the_same_in_any_form(sample_of, fashion):
    order = np.concatenate([np.flatnonzero(fashion[1] == label)[:20] for label in range(10)])
    x, y = fashion[0][order], fashion[1][order]
    from_arrays, from_folders = (sample_of(content, examples=50) for content in (npz(x=x, y=y), archive(folders(x, y))))
    assert np.bincount(from_arrays.labels).tolist() == [5] * 10
    assert from_arrays.sha256 == from_folders.sha256
    assert np.array_equal(x[from_arrays.positions], from_arrays.images)


def test_floats_between_the_levels_are_not_rounded(sample_of):
    x = np.random.default_rng(0).random((4, 1, 5, 5), np.float32)
    sample = sample_of(npz(x=x, y=[0, 1, 0, 1]))
    assert np.array_equal(sample.images, x[sample.positions])


def test_an_empty_folder_keeps_its_class_number(sample_of, few):
    assert sorted(sample_of(archive(folders(few[0][:2], ["a", "c"]) | {"b/": b""})).labels) == [0, 2]


def test_photographs_are_resized_and_centre_cropped(sample_of):
    generator = np.random.default_rng(0)
    wide, tall = (generator.integers(0, 256, (3, *size), np.uint8) for size in ((20, 40), (50, 30)))
    content = archive(folders([wide, tall], [0, 1]))
    with refused("mixed_image_sizes", "20×40", "50×30", "resize"):
        sample_of(content)
    sample = sample_of(content, resize=10, crop=8)
    expected = Image.fromarray(wide.transpose(1, 2, 0)).resize((20, 10), Image.Resampling.BILINEAR).crop((6, 1, 14, 9))
    assert np.array_equal(sample.images[sample.labels == 0][0].transpose(1, 2, 0), expected)


def test_grey_images_can_be_given_three_channels(sample_of, few):
    forms = (npz(x=few[0], y=few[1]), archive(folders(*few)))
    assert {sample_of(form, channels=3).sha256 for form in forms} == {
        sample_of(npz(x=few[0].repeat(3, 1), y=few[1])).sha256
    }


BAD = {
    "normalised": (lambda x, y: npz(x=x / 127.5 - 1, y=y), "pixel_range", "from -1 to 1"),
    "floats to 255": (lambda x, y: npz(x=x.astype("f4"), y=y), "pixel_range", "0 to 255"),
    "divided twice": (lambda x, y: npz(x=x / 255 / 255, y=y), "pixel_range", "0.003922"),
    "NaN": (lambda x, y: npz(x=np.where(x > 0, x / 255, np.nan), y=y), "pixel_range", "nan"),
    "flattened": (lambda x, y: npz(x=x.reshape(40, -1), y=y), "invalid_images", "(40, 784)"),
    "too few labels": (lambda x, y: npz(x=x, y=y[:5]), "invalid_labels", "40 images"),
    "unlabelled": (lambda x, y: parquet(x, y * 0 - 1), "invalid_labels", "-1"),
    "soft labels": (lambda x, y: npz(x=x, y=np.eye(10)[y] * 0.9), "invalid_labels", "one-hot"),
    "words as labels": (lambda x, y: npz(x=x, y=y.astype(str)), "invalid_labels", "position"),
    "pickled arrays": (lambda x, y: npz(x=x.astype(object), y=y), "damaged_dataset", "allow_pickle"),
    "only training": (lambda x, y: npz(x_train=x, y_train=y), "unknown_dataset_layout", "x_train"),
    "other columns": (lambda x, y: parquet(x, y, label="digit"), "unknown_dataset_layout", "digit"),
    "no folders": (lambda x, y: archive(folders(x, y, "{number}.png")), "unknown_dataset_layout", "class"),
    "no class folders": (lambda x, y: archive(folders(x, y, "test/{number}.png")), "unknown_dataset_layout", "class"),
    "other splits": (
        lambda x, y: archive(folders(x, y, "train/{label}/{number}.png") | folders(x, y, "val/{label}/{number}.png")),
        "unknown_dataset_layout",
        "train, val",
    ),
    "broken image": (
        lambda x, y: archive(folders(x, y) | {"3/bad.png": encoded(x[0])[:60]}),
        "invalid_images",
        "3/bad.png",
    ),
    "cut short": (lambda x, y: npz(x=x, y=y)[:2000], "truncated_file", "cut short"),
    "huge images": (lambda x, y: npz(x=np.ones((2, 1, 1025, 4), "f2"), y=y[:2]), "dataset_too_large", "1024"),
    "CSV": (lambda x, y: b"label,pixel0\n", "not_a_dataset", "numpy.savez"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_dataset_is_refused_with_its_cause(sample_of, few, kind):
    write, code, words = BAD[kind]
    with refused(code, words):
        sample_of(write(*few))


@pytest.mark.parametrize("limit", ["UNPACKED_BYTES", "ARCHIVE_INDEX_BYTES"])
def test_an_archive_past_a_limit_is_refused_before_it_is_unpacked(monkeypatch, sample_of, few, limit):
    monkeypatch.setattr(limits, limit, 1000)
    with refused("archive_too_large"):
        sample_of(archive(folders(*few)))


@pytest.mark.parametrize("form", ["Keras", "Parquet", "mixed modes", "checkpoint"])
def test_random_damage_gives_only_named_errors(tmp_path, sample_of, few, late, form):
    whole = late.read_bytes() if form == "checkpoint" else FORMS[form](few[0][:6], few[1][:6])
    luck, codes = random.Random(0), set()
    for _ in range(250):
        content = bytearray(whole)
        for _ in range(luck.choice([1, 3, 20])):
            # Headers and indexes are at the two ends.
            place = luck.choice([luck.randrange(len(content)), luck.randrange(200), -luck.randrange(1, 600)])
            content[place] = luck.choice([0, 255, luck.randrange(256)])
        for read in (lambda: sample_of(content), lambda: checkpoint_format(tmp_path / "upload")):  # noqa: B023
            try:
                read()
            except flatness.FlatnessError as error:
                codes.add(error.code)
    assert len(codes) > 2
