import io
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import flatness
from flatness import limits
from flatness.inputs.checkpoints import checkpoint_format
from flatness.inputs.datasets.sources import open_for
from flatness.schema.settings import Settings
from tests.inputs.forms import FORMS, archive, cifar_batch, encoded, folders, idx, npz, parquet, tar, unpacked
from tests.material import refused


@pytest.fixture
def few(fashion):
    return fashion[0][:40], fashion[1][:40]


@pytest.fixture
def sample_of(tmp_path):
    def read(content, **options):
        if isinstance(content, bytes | bytearray):
            (tmp_path / "upload").write_bytes(content)
            content = tmp_path / "upload"
        split, settings = open_for(content, Settings, options)
        return split.part(settings).read().sample(settings)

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
    assert first.result.model_dump(
        exclude={"cost": True, "per_class": {"__all__": {"name"}}}
    ) == second.result.model_dump(exclude={"cost": True, "per_class": {"__all__": {"name"}}})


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


def test_arrays_that_have_a_hub_models_size_are_not_cropped_again(sample_of, few):
    kept, again = (sample_of(few, resize=32, crop=28, keeps_fitted=keeps) for keeps in (True, False))
    assert kept.sha256 == sample_of(few).sha256 != again.sha256


def test_grey_images_can_be_given_three_channels(sample_of, few):
    forms = (npz(x=few[0], y=few[1]), archive(folders(*few)))
    assert {sample_of(form, channels=3).sha256 for form in forms} == {
        sample_of(npz(x=few[0].repeat(3, 1), y=few[1])).sha256
    }


@pytest.mark.parametrize("floats", [False, True])
def test_a_pair_of_arrays_is_resized_to_a_height_and_width_with_the_interpolation_asked_for(sample_of, few, floats):
    x = few[0] / np.float32(256) if floats else few[0]
    sample = sample_of(
        (x, few[1]), resize="14x20", crop=(12, 17), interpolation="bicubic", centring="floor", channels=3
    )
    expected = (
        Image.fromarray(x[sample.positions[0], 0]).resize((20, 14), Image.Resampling.BICUBIC).crop((1, 1, 18, 13))
    )
    assert np.array_equal(sample.images[0], [np.asarray(expected).clip(0, 1 if floats else 255)] * 3)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_normalised_arrays_are_the_same_sample_when_normalize_says_how(sample_of, few, dtype):
    normalised = (((few[0] / 255 - 0.286) / 0.353).astype(dtype), few[1])
    assert sample_of(normalised, normalize=((0.286,), np.array([0.353]))).sha256 == sample_of(few).sha256
    with refused("pixel_range", "with `normalize` undone"):
        sample_of(normalised, normalize=(0.5, 0.5))


def test_torchvisions_download_folders_give_their_splits(tmp_path, sample_of, few):
    x, y = (
        np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8),
        np.array([3, 0, 9, 1, 0, 2, 7, 4, 5, 1]),
    )
    savemat(mat := io.BytesIO(), {"X": x.transpose(2, 3, 1, 0), "y": np.where(y, y, 10)[:, None]})
    names = [f"thing {n}" for n in range(10)]
    downloads = {
        "10/cifar-10-batches-py/data_batch_1": cifar_batch(x[:4], y[:4]),
        "10/cifar-10-batches-py/data_batch_2": cifar_batch(x[4:], y[4:]),
        "10/cifar-10-batches-py/test_batch": cifar_batch(x[:2], y[:2]),
        "10/cifar-10-batches-py/batches.meta": pickle.dumps({b"label_names": names}),
        "100/cifar-100-python/train": cifar_batch(x, y, "fine_labels"),
        "100/cifar-100-python/meta": pickle.dumps({"fine_label_names": names, "coarse_label_names": ["all"]}),
        "svhn/train_32x32.mat": mat.getvalue(),
    }
    root = unpacked(
        downloads | {f"FashionMNIST/raw/{name}": each for name, each in idx(*few).items()}, tmp_path / "data"
    )
    found = [sample_of(data, split="train") for data in (root / "10", root / "100", root / "svhn")]
    assert {each.sha256 for each in found} == {sample_of((x, y)).sha256}
    assert found[0].names.classes == found[1].names.classes == names
    assert (len(sample_of(root / "10").labels), sample_of(root / "FashionMNIST").sha256) == (2, sample_of(few).sha256)
    with refused("unknown_dataset_layout", "several", "FashionMNIST/raw", "svhn"):
        sample_of(root)
    with refused("unknown_split", "only: train"):
        sample_of(root / "svhn")
    with refused("damaged_dataset", "pathlib", "code"):
        sample_of(tar({"test_batch": pickle.dumps({"data": Path()})}))


def test_a_job_reads_only_its_own_examples_of_a_folder(tmp_path, sample_of):
    x, y = np.random.default_rng(0).integers(0, 256, (200, 1, 4, 4), np.uint8), np.arange(200) % 4
    root = unpacked(folders(x, y, "test/{label}/{number}.png") | {"train/0/broken.png": b""}, tmp_path / "data")
    (root / "test" / "0" / "loop").symlink_to(root)
    first = sample_of(root, examples=40, resize=256)
    for file in {*root.glob("test/?/*.png")} - {root / name for name in first.names.files}:
        file.write_bytes(b"broken")
    assert sample_of(root, examples=40, resize=256).sha256 == first.sha256
    with refused("invalid_images", "test/"):
        sample_of(root, examples=41, resize=256)


SHEETS = {
    "plain": ("path,label\n", "{path},{label}\n", "utf-8"),
    "no header": ("", "{path},{label}\n", "utf-8"),
    "Excel": ("Datei;Größe;Label;\r\n", '"{windows}";1,5;{label},0;\r\n', "cp1252"),
    "Unicode text": ("Our images\r\n\r\nlabel\tfile\r\n", "{label}\t{path}\r\n", "utf-16"),
    "pandas": (",filename,class,split\n", "7, {path} , {label},test\n8,absent.png,1,train\n,,,\n", "utf-8-sig"),
}


@pytest.mark.parametrize("kind", SHEETS)
def test_a_csv_file_of_paths_is_the_same_sample_however_it_was_saved(tmp_path, sample_of, few, kind):
    header, row, encoding = SHEETS[kind]
    unpacked(members := folders(*few, "für dich/{number}.png"), tmp_path)
    paths = [*members]
    rows = (
        row.format(path=path, windows=path.replace("/", "\\"), label=n) for path, n in zip(paths, few[1], strict=True)
    )
    (tmp_path / "list.csv").write_bytes((header + "".join(rows)).encode(encoding))
    sample = sample_of(tmp_path / "list.csv")
    assert (sample.sha256, sample.names.files) == (sample_of(few).sha256, [paths[n] for n in sample.positions])


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("path,label\na.png,1\nb.png,\n", "unknown_dataset_layout", "Line 3 has no label"),
        ("path,label\na.png,\nb.png,1\nc.png,0\n", "unknown_dataset_layout", "Line 2 has no label"),
        ("path,label\na.png,1\nb.png,O\nc.png,0\n", "unknown_dataset_layout", "Line 3 has no label, but 'O'"),
        ("path,label\na.png,1\n,2\nb.png,1", "unknown_dataset_layout", "Line 3 has no path"),
        ("path,age,site\na.png,1,2\nb.png,2,3\n", "unknown_dataset_layout", "which columns"),
        ("label,pixel0\n1,0\n", "unknown_dataset_layout", "No row"),
        ("a.png,0\nb.png,1\n", "unreadable_file", ".png: No such file"),
    ],
)
def test_a_csv_file_with_a_gap_is_refused(tmp_path, sample_of, text, code, words):
    (tmp_path / "list.csv").write_text(text)
    with refused(code, words):
        sample_of(tmp_path / "list.csv")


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
    "HEIC": (lambda x, y: archive(folders(x, y) | {"3/a.HEIC": b""}), "invalid_images", "3/a.HEIC"),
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


@pytest.mark.parametrize("form", ["Keras", "Parquet", "mixed modes", "plain tar", "IDX files", "checkpoint"])
def test_random_damage_gives_only_named_errors(tmp_path, sample_of, few, late, form):
    whole = late.read_bytes() if form == "checkpoint" else FORMS[form](few[0][:6], few[1][:6])
    luck, codes = random.Random(0), set()
    for _ in range(150):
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
