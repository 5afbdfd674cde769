import shutil
from collections import Counter
from functools import cache
from itertools import groupby

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from sortline.data.loading.loader import LoadOptions, load_source
from sortline.data.splits.assignment import (
    assign_splits,
    check_class_coverage,
    check_fixed_split,
    read_split_manifest,
    write_split_manifest,
)
from sortline.data.splits.cross_validation import make_group_folds
from sortline.data.splits.split_file import apply_split_file
from sortline.errors import SortlineError
from sortline.io.source import DataSource
from sortline.structures.dataset import SPLITS
from sortline.structures.detections import Detections
from support.helpers import encode_image, make_image, write_files

SPLIT_FRACTIONS = {"train": 0.7, "val": 0.15, "test": 0.15}


def load_labeled_dataset(directory):
    stats = {}
    return load_source(
        DataSource(directory), LoadOptions(), stats_by_hash=stats
    ).dataset.select_labeled(), stats


def split_directory(directory, manifest=None, pattern=None):
    dataset, issues = assign_splits(
        *load_labeled_dataset(directory), {} if manifest is None else manifest, SPLIT_FRACTIONS, pattern
    )
    return {record.path.rpartition("/")[2]: record for record in dataset.photos}, issues


@pytest.fixture
def source_directory(demo_directory, tmp_path):
    return shutil.copytree(demo_directory, tmp_path / "source")


@cache
def load_demo_records(demo_directory):
    return load_labeled_dataset(demo_directory)[0].photos


def load_scene(demo_directory, index):
    """Return the demo image at `index` and its labels."""
    record = load_demo_records(demo_directory)[index]
    return Image.open(demo_directory / record.path), record.objects


def write_sample(directory, name, image, labels, boxes=None, **options):
    boxes = (labels.xyxy if boxes is None else boxes) / (image.size * 2)
    rows = [
        f"{class_id} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
        for class_id, (left, top, right, bottom) in zip(labels.class_id, boxes.tolist(), strict=True)
        if left >= 0 and top >= 0 and right <= 1 and bottom <= 1
    ]
    write_files(directory, {f"{name}.jpg": encode_image(image, **options), f"{name}.txt": "\n".join(rows)})


def write_shifted_sample(directory, name, image, labels, left, width=640):
    """Write the crop of `image` that is visible after the belt has moved by `left` pixels."""
    write_sample(
        directory, name, image.crop((left, 0, left + width, 480)), labels, labels.xyxy - [left, 0, left, 0]
    )


def test_assign_splits_separates_different_objects_on_same_belt(source_directory):
    records, _ = split_directory(source_directory)
    assert len({record.group for record in records.values()}) == 36
    assert all(
        5 <= Counter(record.split for record in records.values())[name] <= 6 for name in ("val", "test")
    )


def test_assign_splits_groups_each_kind_of_copy_with_original(demo_directory, source_directory):
    scenes = [load_scene(demo_directory, index) for index in range(7)]
    shutil.copy(demo_directory / "images/walnuts-0-0000.jpg", source_directory / "bytes.jpg")
    shutil.copy(demo_directory / "labels/walnuts-0-0000.txt", source_directory / "bytes.txt")
    write_sample(source_directory, "saved", *scenes[1], quality=40)
    write_shifted_sample(source_directory, "shifted", *scenes[2], 2)
    write_sample(source_directory, "lit", ImageEnhance.Brightness(scenes[3][0]).enhance(0.7), scenes[3][1])
    image, labels = scenes[4]
    write_sample(
        source_directory,
        "mirror",
        image.transpose(Image.FLIP_LEFT_RIGHT),
        labels,
        labels.xyxy[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [640, 0, 640, 0],
    )
    write_shifted_sample(source_directory, "tile", *scenes[5], 200, 440)
    write_sample(source_directory, "walnuts-0-0006_jpg.rf.0a1b2c", scenes[6][0].rotate(30), scenes[6][1])
    records, _ = split_directory(source_directory)
    for index, name in enumerate(
        ["bytes", "saved", "shifted", "lit", "mirror", "tile", "walnuts-0-0006_jpg.rf.0a1b2c"]
    ):
        copy, original = records[f"{name}.jpg"], records[f"walnuts-0-{index:04d}.jpg"]
        assert (copy.group, copy.split) == (original.group, original.split), name
    assert len({record.group for record in records.values()}) == 36


def write_video_frames(demo_directory, directory, frames, format_name="frame_{:04d}".format, step=45):
    strip = Image.new("RGB", (640 * 16, 480))
    parts = [load_scene(demo_directory, index) for index in range(16)]
    for index, (image, _) in enumerate(parts):
        strip.paste(image, (640 * index, 0))
    labels = Detections.merge([labels for _, labels in parts])
    labels.xyxy += np.repeat(np.arange(16) * 640, [len(part) for _, part in parts])[:, None] * np.array(
        [1, 0, 1, 0], np.float32
    )
    for frame in frames:
        write_shifted_sample(directory, format_name(frame), strip, labels, step * frame)


def test_assign_splits_splits_long_video_with_gaps_and_is_stable(demo_directory, tmp_path):
    write_video_frames(demo_directory, tmp_path, range(100))
    records, issues = split_directory(tmp_path, manifest := {})
    frames = {int(name[6:10]): record.split for name, record in records.items()}
    assert set(frames.values()) == set(SPLITS)
    assert all(
        frames[first] == frames[second] for first in frames for second in frames if abs(first - second) <= 10
    )
    assert [issue.kind for issue in issues] == ["bridges two splits"] * (100 - len(frames))
    assert {name: record.split for name, record in split_directory(tmp_path, manifest)[0].items()} == {
        name: record.split for name, record in records.items()
    }


def test_assign_splits_groups_frames_named_by_timestamp(demo_directory, source_directory):
    write_video_frames(demo_directory, source_directory / "night", range(3), "1670577347.00{}843".format)
    records, _ = split_directory(source_directory)
    assert len({record.group for name, record in records.items() if name.startswith("167")}) == 1


def test_assign_splits_keeps_assignments_when_images_are_added_or_renamed(source_directory, tmp_path):
    pending_directory = tmp_path / "later"
    pending_directory.mkdir()
    for image_path in sorted(source_directory.glob("images/*"))[14:]:
        image_path.rename(pending_directory / image_path.name)
    initial_records, _ = split_directory(source_directory, manifest := {})
    write_split_manifest(tmp_path / "splits.csv", manifest)
    shutil.copytree(pending_directory, source_directory / "images", dirs_exist_ok=True)
    for subdirectory, suffix in (("images", "jpg"), ("labels", "txt")):
        (source_directory / subdirectory / f"walnuts-0-0000.{suffix}").rename(
            source_directory / subdirectory / f"=renamed.{suffix}"
        )
    final_splits = {
        record.sha256: record.split
        for record in split_directory(source_directory, read_split_manifest(tmp_path / "splits.csv"))[
            0
        ].values()
    }
    assert len(final_splits) == 36
    assert all(final_splits[record.sha256] == record.split for record in initial_records.values())


def test_assign_splits_groups_by_pattern(source_directory):
    records, _ = split_directory(source_directory, pattern=r"-00(\d)")
    assert len({record.group for record in records.values()}) == 4
    assert {record.split for record in records.values()} == set(SPLITS)
    with pytest.raises(SortlineError, match="matches no photo"):
        split_directory(source_directory, pattern="nothing")


def test_assign_splits_keeps_source_splits_and_fixes_leakage(demo_directory, tmp_path):
    for index in range(20):
        write_sample(
            tmp_path,
            f"{'train' if index < 12 else 'valid' if index < 16 else 'test'}/p{index}",
            *load_scene(demo_directory, index),
        )
    write_sample(tmp_path, "test/leak", *load_scene(demo_directory, 0), quality=50)
    records, issues = split_directory(tmp_path)
    assert [records[f"p{index}.jpg"].split for index in range(20)] == ["train"] * 12 + ["val"] * 4 + [
        "test"
    ] * 4
    assert [(issue.kind, issue.image_path) for issue in issues] == [("source split leaks", "test/leak.jpg")]


def test_assign_splits_stratifies_rare_class_or_reports_it(source_directory):
    with (source_directory / "classes.txt").open("a", encoding="utf-8") as file:
        file.write("stone\nglass\n")
    for index, class_id in ((3, 5), (17, 5), (30, 5), (9, 6)):
        with (source_directory / f"labels/walnuts-0-{index:04d}.txt").open("a", encoding="utf-8") as file:
            file.write(f"{class_id} .5 .5 .05 .05\n")
    dataset, _ = assign_splits(*load_labeled_dataset(source_directory), {}, SPLIT_FRACTIONS, None)
    assert [dataset.select_split(name).count_objects_by_class()["stone"] for name in SPLITS] == [1, 1, 1]
    assert [issue.message for issue in check_class_coverage(dataset)] == [
        "'glass' has no object in val or test. Label more of it."
    ]


def test_split_file_is_applied_and_its_leakage_reported(demo_directory, source_directory, tmp_path):
    write_sample(source_directory, "leak", *load_scene(demo_directory, 0), quality=50)
    text = "My split\r\n\r\nSplit;Image\r\nTrain;walnuts-0-0000.jpg\r\nvalid;images/walnuts-0-0001.jpg\r\nTEST;leak\r\n"
    dataset, stats = load_labeled_dataset(source_directory)
    dataset, issues = apply_split_file(dataset, write_files(tmp_path, {"s.csv": text}) / "s.csv")
    assert [record.split for record in dataset.photos] == ["train", "val", "test"]
    assert len(issues) == 34
    assert [issue.kind for issue in check_fixed_split(dataset, stats, None)[1]] == ["split.file leaks"]
    with pytest.raises(SortlineError, match="line 2: 'dev' is not a split"):
        apply_split_file(dataset, write_files(tmp_path, {"s.csv": "image,split\nleak.jpg,dev"}) / "s.csv")


@pytest.mark.parametrize("shuffled", [False, True])
def test_assign_splits_makes_enough_test_groups_from_one_video(demo_directory, tmp_path, shuffled):
    frame_numbers = np.random.default_rng(0).permutation(90) if shuffled else np.arange(90)
    write_video_frames(
        demo_directory, tmp_path, range(90), lambda frame: f"{frame_numbers[frame]:04d}", step=100
    )
    dataset, _ = assign_splits(*load_labeled_dataset(tmp_path), {}, SPLIT_FRACTIONS, None)
    splits_by_offset = {
        100 * frame_numbers.tolist().index(int(record.path[:4])): record.split for record in dataset.photos
    }
    assert all(
        splits_by_offset[initial_records] == splits_by_offset[second]
        for initial_records in splits_by_offset
        for second in splits_by_offset
        if abs(initial_records - second) < 640
    )
    assert len({record.group for record in dataset.select_split("test").photos}) >= 5
    assert len(dataset.select_split("train").photos) > len(dataset.select_split("test").photos)
    with pytest.raises(SortlineError, match="3 separate scenes"):
        make_group_folds(dataset, 3)


@pytest.mark.parametrize("name", ["IMG_{:04d}", "1700000000.{:03d}", "tray_{}_0_900_64", "a_jpg.rf.{}"])
def test_assign_splits_does_not_group_by_name_alone(demo_directory, tmp_path, name):
    for index in range(24):
        write_sample(tmp_path, name.format(3 * index), *load_scene(demo_directory, index))
    records, issues = split_directory(tmp_path)
    assert (len({record.group for record in records.values()}), issues) == (24, [])


def test_assign_splits_separates_similar_objects_at_different_positions(tmp_path):
    for index, (x, y) in enumerate(np.random.default_rng(0).integers(0, (160, 70), (24, 2)).tolist()):
        box = (x, y, x + 40, y + 30)
        write_sample(
            tmp_path,
            f"1700000000.{index:03d}",
            make_image(index, box=box),
            Detections.from_arrays([box], [0]),
        )
    assert len({record.group for record in split_directory(tmp_path)[0].values()}) >= 23


def write_stopped_belt(demo_directory, directory, frame_count):
    image, labels = load_scene(demo_directory, 0)
    rng = np.random.default_rng(0)
    for index in range(frame_count):
        noisy = np.asarray(image) * rng.uniform(0.9, 1.1) + rng.normal(0, 6, (480, 640, 1))
        write_sample(
            directory,
            f"stop{rng.integers(10**6)}-{index}",
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)),
            labels,
        )


def test_assign_splits_groups_and_reports_stopped_belt(demo_directory, source_directory):
    write_stopped_belt(demo_directory, source_directory, 50)
    records, issues = split_directory(source_directory)
    assert {(record.group, record.split) for name, record in records.items() if "stop" in name} == {
        (records["walnuts-0-0000.jpg"].group, "train")
    }
    assert [issue.kind for issue in issues] == ["repeated scene"]


def test_assign_splits_excludes_leaked_images_without_changing_manifest(demo_directory, source_directory):
    write_stopped_belt(demo_directory, source_directory, 6)
    dataset, stats = load_labeled_dataset(source_directory)
    manifest = {
        record.sha256: (SPLITS[index % 3], record.path) for index, record in enumerate(dataset.photos)
    }
    original_manifest = dict(manifest)
    split_dataset, issues = assign_splits(dataset, stats, manifest, SPLIT_FRACTIONS, None)
    assert manifest == original_manifest
    assert all(record.split == manifest[record.sha256][0] for record in split_dataset.photos)
    assert [(issue.kind, issue.image_path[:4]) for issue in issues] == [("leak between splits", "stop")] * 4


def test_check_class_coverage_reports_removed_images_when_split_is_empty(source_directory):
    manifest = {}
    records, _ = split_directory(source_directory, manifest)
    for record in records.values():
        if record.split != "train":
            (source_directory / record.path).unlink()
    dataset, issues = assign_splits(*load_labeled_dataset(source_directory), manifest, SPLIT_FRACTIONS, None)
    with pytest.raises(SortlineError, match=r"val split .* have left the source"):
        check_class_coverage(dataset, manifest, issues)


def test_assign_splits_spreads_few_frames_among_single_object_images(demo_directory, tmp_path):
    names = (demo_directory / "classes.txt").read_text(encoding="utf-8").splitlines()
    rng = np.random.default_rng(0)
    for index in range(40):
        image = Image.new("RGB", (96, 96), (200, 200, 200))
        ImageDraw.Draw(image).polygon(
            (rng.integers(10, 35, (4, 2)) + [(0, 0), (50, 0), (50, 50), (0, 50)]).ravel().tolist(), "brown"
        )
        write_files(tmp_path, {f"{names[index % 2]}/{index}.png": encode_image(image, "PNG")})
    manifest = {}
    split_directory(tmp_path, manifest)
    write_files(tmp_path, {"frames/classes.txt": "\n".join(names)})
    for index in range(6):
        write_sample(tmp_path, f"frames/f{index}", *load_scene(demo_directory, index))
    counts = Counter(
        record.split
        for record in split_directory(tmp_path, manifest)[0].values()
        if not record.is_from_class_directory
    )
    assert min(counts["train"], counts["test"]) >= 2
    assert counts["val"] >= 1


def test_assign_splits_reassigns_images_when_entire_manifest_leaks(demo_directory, tmp_path):
    write_video_frames(demo_directory, tmp_path, range(60), step=100)
    dataset, stats = load_labeled_dataset(tmp_path)
    manifest = {
        record.sha256: (SPLITS[index % 3], record.path) for index, record in enumerate(dataset.photos)
    }
    split_dataset, issues = assign_splits(dataset, stats, manifest, SPLIT_FRACTIONS, None)
    assert [split for split, _ in groupby(record.split for record in split_dataset.photos)] == [
        "test",
        "val",
        "train",
    ]
    assert {sha256: split for sha256, (split, _) in manifest.items()} == {
        record.sha256: record.split for record in split_dataset.photos
    }
    assert "leak between splits" in {issue.kind for issue in issues}
