from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np
import pytest
from PIL import Image

import sortline
from sortline.augment.bank import build_cutout_bank
from sortline.augment.copy_paste import CopyPaste
from sortline.augment.paper_eed import extract_box_crops, generate_paper_scene
from sortline.augment.scene import Scene, compute_ellipse_keypoints
from sortline.augment.single_objects import estimate_zoom_and_gain, rescale_single_object_images
from sortline.io import images
from sortline.io.csv_files import read_csv_columns
from sortline.io.files import read_json
from sortline.io.images import ResizeConfig
from sortline.io.source import DataSource
from sortline.ops.boxes import box_centers, box_sizes
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.training.autotune.scaling import build_plan_for_object_size
from sortline.training.settings import AnchorsParams
from support.helpers import encode_image, run_stages, set_params, write_files

BACKGROUND, NUT = (70, 90, 150), (220, 170, 60)
NATIVE_SIZING = ResizeConfig(400)


def make_tray_png(*centers, color=NUT, size=(300, 400), seed=0):
    """Return a PNG image with an ellipse of 48 by 28 pixels at each of `centers`."""
    image = np.random.default_rng(seed).normal(BACKGROUND, 3, (*size, 3)).astype(np.uint8)
    for center in centers:
        cv2.ellipse(image, center, (24, 14), 0, 0, 360, color, -1)
    return encode_image(Image.fromarray(image), "PNG")


def make_nut_dataset(directory, labeled, unlabeled=(), padding=0):
    rows = "".join(
        f"a.png,{x - 24 - padding},{y - 14 - padding},{x + 25 + padding},{y + 15 + padding},nut\n"
        for x, y in labeled
    )
    files = {"a.png": make_tray_png(*labeled, *unlabeled), "a.csv": f"image,x1,y1,x2,y2,class\n{rows}"}
    return sortline.read_labels(write_files(directory, files)).dataset


def is_nut(image):
    return image[..., 0] > 150


def test_cutout_mask_is_segmented_from_box_alone(tmp_path):
    (cutout,) = build_cutout_bank(make_nut_dataset(tmp_path, [(100, 100)], padding=3), NATIVE_SIZING).cutouts
    rgba = images.decode_png(cutout.png)
    assert (rgba[..., 3] > 200).sum() == pytest.approx(np.pi * 24.5 * 14.5, rel=0.1)
    assert is_nut(rgba[rgba[..., 3] == 255]).mean() > 0.97
    assert cutout.padding == pytest.approx(3, abs=1)


def test_cutout_bank_skips_truncated_crowded_and_absent_objects(tmp_path):
    dataset = make_nut_dataset(tmp_path, [(24, 50), (100, 100), (120, 104), (300, 200)])
    with_empty_box = Detections.merge(
        [dataset.photos[0].objects, Detections.from_arrays([(200, 20, 250, 50)], [0])]
    )
    dataset = dataset.with_images([replace(dataset.photos[0], objects=with_empty_box)])
    assert [cutout.index for cutout in build_cutout_bank(dataset, NATIVE_SIZING).cutouts] == [3]


def test_backgrounds_exclude_labeled_and_unlabeled_objects(tmp_path):
    (background,) = build_cutout_bank(
        make_nut_dataset(tmp_path / "a", [(100, 100), (300, 60)], [(200, 220)]), NATIVE_SIZING
    ).backgrounds
    assert np.abs(images.decode_png(background.png).astype(int) - BACKGROUND).max() < 25


def test_backgrounds_come_from_empty_belt_images_when_given(tmp_path):
    belt = DataSource(write_files(tmp_path / "belt", {"empty.png": make_tray_png()}))
    assert [
        background.source_path
        for background in build_cutout_bank(
            make_nut_dataset(tmp_path / "a", [(100, 100)]), NATIVE_SIZING, belt
        ).backgrounds
    ] == ["empty.png"]


@pytest.mark.parametrize("padding", [0, 4])
def test_paste_cutouts_keeps_annotator_padding_after_rotation(tmp_path, padding):
    copy_paste = CopyPaste(
        build_cutout_bank(make_nut_dataset(tmp_path, [(100, 100)], padding=padding), NATIVE_SIZING).cutouts,
        1,
        0.2,
        True,
    )
    paddings = []
    for seed in range(20):
        scene = Scene(
            np.full((400, 400, 3), BACKGROUND, np.uint8),
            Detections.from_arrays(),
            compute_ellipse_keypoints(np.empty((0, 4))),
            103,
        )
        copy_paste.paste_cutouts(scene, 1, 1, np.array(1), np.random.default_rng(seed))
        paddings.append(
            box_sizes(scene.compute_visible_labels()[0].xyxy[0])
            - cv2.boundingRect(is_nut(scene.image).astype(np.uint8))[2:]
        )
    assert np.median(paddings) / 2 == pytest.approx(padding, abs=1)


@pytest.mark.parametrize(
    ("occlusion_start", "right", "ignored"), [(100, 60, False), (45, 45, False), (30, 60, True)]
)
def test_visible_labels_account_for_occlusion(occlusion_start, right, ignored):
    objects = Detections.from_arrays([(20, 20, 60, 60)], [0])
    instance_map = np.zeros((100, 100), np.uint16)
    instance_map[:, occlusion_start:] = 2
    labels, _ = Scene(
        np.zeros((100, 100, 3), np.uint8),
        objects,
        compute_ellipse_keypoints(objects.xyxy),
        0,
        instance_map=instance_map,
    ).compute_visible_labels()
    assert (labels.xyxy[0, 2], labels.ignored[0]) == (pytest.approx(right, abs=3), ignored)


def test_paper_scene_has_ten_objects_half_diagonal_apart(tmp_path):
    crops = extract_box_crops(make_nut_dataset(tmp_path, [(100, 100), (300, 200)]), NATIVE_SIZING)
    diagonal = np.hypot(49, 29) * 640 / 400
    for seed in range(10):
        image, objects, origins = generate_paper_scene(crops, np.random.default_rng(seed))
        assert (image.shape, len(objects), len(origins)) == ((640, 640, 3), 10, 10)
        assert (
            min(np.hypot(*(first - second)) for first, second in combinations(box_centers(objects.xyxy), 2))
            > diagonal / 2 - 2
        )
        x, y = box_centers(objects.xyxy[-1]).astype(int)
        assert is_nut(image[y, x])


def test_paper_mode_writes_scenes_from_training_images_and_trains(project):
    set_params(project, "eed.mode=paper", "eed.scenes=6", "train.steps=2")
    run_stages(project, "eed", "train")
    scenes = sortline.read_labels(project / paths.CUTOUT_BANK / "paper").dataset
    assert [len(image.objects) for image in scenes.photos] == [10] * 6
    splits = {
        image: split
        for _, (image, split) in read_csv_columns(project / paths.SPLIT_MANIFEST, ("image", "split"))
    }
    origins = read_csv_columns(project / paths.CUTOUT_BANK / "paper/origins.csv", ("fromphoto",))
    assert [splits[image] for _, (image,) in origins] == ["train"] * 60


def test_backgrounds_from_user_exclude_stray_objects(tmp_path):
    belt = DataSource(
        write_files(tmp_path / "belt", {"a.png": make_tray_png((200, 150)), "b.png": make_tray_png(seed=1)})
    )
    backgrounds = build_cutout_bank(
        make_nut_dataset(tmp_path / "nuts", [(100, 100)]), NATIVE_SIZING, belt
    ).backgrounds
    assert [is_nut(images.decode_png(background.png)).sum() for background in backgrounds] == [0, 0]


@pytest.mark.parametrize("single_count", [1, 6])
def test_single_object_images_match_size_and_brightness_of_frames(tmp_path, single_count):
    frames = make_nut_dataset(tmp_path / "all/frames", [(100, 100), (300, 200)])
    for index in range(single_count):
        large = cv2.resize(
            images.decode_image(make_tray_png((45, 45), size=(90, 90), seed=index)), None, fx=1.5, fy=1.5
        )
        write_files(
            tmp_path,
            {
                f"all/{'x' * index}.png": encode_image(
                    Image.fromarray(cv2.convertScaleAbs(large, alpha=1.1)), "PNG"
                )
            },
        )
    polygon = (cv2.ellipse2Poly((68, 68), (36, 21), 0, 0, 360, 20)).ravel().tolist()
    objects = Detections.from_arrays([(31, 46, 105, 90)], [0], polygon=[polygon])
    names = [f"{'x' * index}.png" for index in range(single_count)]
    records = [ImageRecord(name, "", 135, 135, objects, True, label_file=name) for name in names]
    frame = replace(frames.photos[0], path="frames/a.png")
    train = Dataset(DataSource(tmp_path / "all"), ["nut"], [frame, frame, *records])
    zoom, gain = estimate_zoom_and_gain(train, train.select_full_frames())
    assert (zoom, gain) == pytest.approx((1 / 1.5, 1 / 1.1), rel=0.03)

    plan = build_plan_for_object_size(train, train.select_full_frames(), zoom, 36, AnchorsParams())
    assert (plan.long_side, bool(plan.scale)) == (pytest.approx(384, abs=8), single_count > 2)
    plan = replace(plan, single_object_zoom=zoom, single_object_gain=gain)
    cutouts = [
        images.decode_png(cutout.png)
        for cutout in build_cutout_bank(rescale_single_object_images(train, plan), plan.sizing).cutouts
    ]
    assert len(cutouts) == 4 + single_count
    for measure in (
        lambda rgba: (rgba[..., 3] > 200).sum(),
        lambda rgba: np.median(rgba[rgba[..., 3] > 250, 0]),
    ):
        assert measure(cutouts[-1]) == pytest.approx(measure(cutouts[0]), rel=0.15)


@pytest.mark.integration
def test_pipeline_detects_crowded_items_when_trained_on_single_object_images(tmp_path, capsys):
    rng = np.random.default_rng(0)
    files = {}
    for name, color in {"good": NUT, "green": (60, 200, 70)}.items():
        for index in range(12):
            center = rng.integers(32, 55, 2).tolist()
            size = rng.integers(90, 130, 2)
            files[f"{name}/{name}{'x' * index}.png"] = make_tray_png(
                center, color=color, size=size, seed=index
            )
    rows = [f"{path},{('train', 'train', 'val', 'test')[index % 4]}\n" for index, path in enumerate(files)]
    write_files(tmp_path, {"split.csv": "image,split\n" + "".join(rows)})
    settings = ["train.steps=80", "scan.settle_seconds=0", f"split.file={tmp_path / 'split.csv'}"]
    project = tmp_path / "project"
    init_project(project, write_files(tmp_path / "source", files), settings=settings)
    run_stages(project, last="export")
    assert "synthetic" in capsys.readouterr().err
    assert read_json(project / paths.METRICS)["synthetic_crowds"]["map50"] > 0.7
    crowd = make_tray_png(*[(x, y) for x in range(60, 600, 70) for y in range(50, 400, 60)], size=(420, 640))
    detections = sortline.Detector(project / paths.DETECTOR).predict(crowd, confidence=0.3)
    assert sum(item.name == "good" for item in detections) == pytest.approx(48, abs=3)
