from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import sortline
from sortline.augment import samples as samples_module
from sortline.augment.bank import CutoutBank, build_cutout_bank
from sortline.augment.crop_samples import CropSampleGenerator
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.augment.tiles import extract_training_tiles
from sortline.augment.transforms import build_transforms
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.errors import SortlineError
from sortline.models.factory import create_model
from sortline.models.network import ModelSpec
from sortline.ops.boxes import box_centers, compute_angle_difference, compute_major_axis_angle
from sortline.structures.detections import Detections
from sortline.training.autotune.anchors import cluster_anchors
from support.helpers import encode_image, hash_files, make_dataset, make_plan, write_files


@pytest.fixture(scope="module")
def ellipse_dataset(tmp_path_factory):
    """Images of a red and a green ellipse on black, so that pixel colors identify each box."""
    files = {}
    for index in range(6):
        boxes = [(20 + 9 * index, 30, 70 + 9 * index, 54), (200, 90 + 7 * index, 224, 140 + 7 * index)]
        image = Image.new("RGB", (320, 240))
        for (left, top, right, bottom), color in zip(boxes, ["red", "lime"], strict=True):
            ImageDraw.Draw(image).ellipse((left, top, right - 1, bottom - 1), color)
        files[f"{index}.png"] = encode_image(image, "PNG")
        files[f"{index}.csv"] = "image,x1,y1,x2,y2,class,angle\n" + "".join(
            f"{index}.png,{str(box)[1:-1]},{class_id},{90 * class_id}\n" for class_id, box in enumerate(boxes)
        )
    return sortline.read_labels(write_files(tmp_path_factory.mktemp("bars"), files)).dataset


def make_sample_generator(dataset, paste=4, augment=None, distractor_count=0):
    plan = make_plan(dataset)
    eed = EedParams(paste=paste, strangers=distractor_count)
    return SampleGenerator(dataset, build_cutout_bank(dataset, plan.sizing), plan, eed, augment or {})


def test_generate_sample_pastes_no_distractor_without_belt_images(ellipse_dataset):
    plan = replace(make_plan(ellipse_dataset), has_belt_images=False)
    samples = SampleGenerator(
        ellipse_dataset,
        build_cutout_bank(ellipse_dataset, plan.sizing),
        plan,
        EedParams(paste=0, strangers=3),
        {},
    )
    assert not any(np.isnan(samples.generate_sample(0, index).objects.angle).any() for index in range(10))


@pytest.mark.integration
def test_generate_sample_shows_entire_long_objects_in_wide_crops(tmp_path):
    write_demo_dataset(tmp_path, "strands", 6)
    dataset = sortline.read_labels(tmp_path).dataset
    plan = make_plan(dataset)
    assert (plan.half_scale, plan.strides) == (True, [8, 16, 32])
    samples = SampleGenerator(dataset, CutoutBank(), plan, EedParams(strangers=0), {})
    support = dataset.classes.index("steel support")
    uncropped_count = 0
    for index in range(40):
        objects = samples.generate_sample(0, index, crop_size=plan.wide_crop).objects.non_ignored
        xyxy = objects.xyxy[objects.class_id == support]
        uncropped_count += ((xyxy > 0) & (xyxy < plan.wide_crop)).all(axis=1).any()
    assert uncropped_count > 28
    assert (
        len(
            create_model(ModelSpec("sortnet", dataset.classes, plan)).forward_features(
                torch.zeros(2, 64, 96, 3)
            )
        )
        == 3
    )


@pytest.mark.integration
def test_generate_sample_labels_distractors_with_every_class_and_no_origin(ellipse_dataset):
    plain, with_distractors = (
        make_sample_generator(ellipse_dataset, paste=0, distractor_count=count) for count in (0, 3)
    )
    added = Counter()
    for index in range(40):
        image, objects, origins = with_distractors.generate_sample(0, index)
        added.update(objects.class_id[np.isnan(objects.angle)].tolist())
        covered = np.zeros(image.shape[:2], bool)
        for left, top, right, bottom in objects.xyxy.round().astype(int):
            covered[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
        # Only distractors and the gray padding contain blue.
        assert (np.ptp(image, axis=2)[~covered & (image[..., 2] > 150)] > 60).sum() < 20
        assert not any(origins)
        assert not np.isnan(plain.generate_sample(0, index).objects.angle).any()
    assert min(added[0], added[1]) > 20


@pytest.mark.parametrize(("paste", "mosaic"), [(0, False), (4, False), (0, True)])
def test_generate_sample_keeps_boxes_aligned_with_image(ellipse_dataset, paste, mosaic):
    samples = make_sample_generator(ellipse_dataset, paste)
    for index in range(40):
        image, objects, _ = samples.generate_sample(0, index, mosaic=mosaic)
        covered = np.zeros(image.shape[:2], bool)
        for (left, top, right, bottom), class_id, ignored in zip(
            objects.xyxy.round().astype(int), objects.class_id, objects.ignored, strict=True
        ):
            covered[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
            assert ignored or (image[top:bottom, left:right, class_id] > 110).mean() > 0.3
        assert (image.max(axis=2)[~covered] > 170).sum() < 130  # a sliver at the crop's edge has no box


@pytest.mark.parametrize("augment", [{}, {"Rotate": {"limit": 60, "p": 1}}])
def test_generate_sample_rotates_angles_with_image(ellipse_dataset, augment):
    samples, errors = make_sample_generator(ellipse_dataset, 1, augment), []
    for index in range(80):
        image, objects, _ = samples.generate_sample(0, index)
        for (left, top, right, bottom), class_id, angle in zip(
            objects.xyxy, objects.class_id, objects.angle, strict=True
        ):
            mask = (image[..., class_id].astype(int) - image[..., 2] > 90).astype(np.uint8)
            for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
                contour_box = np.concatenate([contour.min(axis=(0, 1)), contour.max(axis=(0, 1))])
                is_inside = contour_box.min() > 1 and contour_box.max() < len(image) - 2
                if is_inside and np.abs(contour_box - [left, top, right, bottom]).max() < 15:
                    errors.append(
                        compute_angle_difference(compute_major_axis_angle(contour[:, 0].tolist()), angle)
                    )
    assert len(errors) > 30
    assert np.nanpercentile(errors, 85) < 3


def test_generate_sample_depends_only_on_key(ellipse_dataset, monkeypatch):
    first = make_sample_generator(ellipse_dataset)
    monkeypatch.setattr(samples_module, "MAX_CACHE_BYTES", 0)  # images are evicted and read again
    second = make_sample_generator(ellipse_dataset)
    expected = [first.generate_sample(0, index)[0] for index in range(12)]
    assert all(
        np.array_equal(second.generate_sample(0, index)[0], expected[index]) for index in reversed(range(12))
    )
    assert len({image.tobytes() for image in expected}) == 12


@pytest.mark.integration
def test_generate_batch_pastes_only_rare_classes_in_late_phase(ellipse_dataset, monkeypatch):
    def get_pasted_classes(progress):
        samples = make_sample_generator(ellipse_dataset, 4).generate_batch(
            0, 0, range(40), False, (), progress
        )
        return {
            sample.objects.class_id[index]
            for sample in samples
            for index, origin in enumerate(sample.origins)
            if origin
        }

    assert get_pasted_classes(0.9) == {0, 1}
    monkeypatch.setattr(samples_module, "RARE_CLASS_THRESHOLD", 1)
    assert (get_pasted_classes(0.5), get_pasted_classes(0.9)) == ({0, 1}, set())


def test_transform_overrides_are_applied(ellipse_dataset):
    plain, inverted = (
        make_sample_generator(ellipse_dataset, augment=overrides).generate_sample(0, 0)[0]
        for overrides in ({}, {"InvertImg": {"p": 1}})
    )
    assert plain.mean() < 100 < inverted.mean()
    assert "VerticalFlip" not in str(build_transforms({"VerticalFlip": {"p": 0}}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MotionBlurr": {}}, "Did you mean 'MotionBlur'"),
        ({"Blur": {"limit": 3}}, "Did you mean 'blur_limit'"),
        ({"Blur": {"p": 3}}, "bad value"),
    ],
)
def test_build_transforms_rejects_invalid_override(overrides, message):
    with pytest.raises(SortlineError, match=message):
        build_transforms(overrides)


@pytest.mark.parametrize(
    "boxes", [[[30, 20]] * 50, [[30, 20], [5, 9]]], ids=["one size", "fewer than anchors"]
)
def test_cluster_anchors_is_finite_for_degenerate_boxes(boxes):
    anchors, mean_best_iou = cluster_anchors(np.array(boxes), 9)
    assert anchors.shape == (9, 2)
    assert np.isfinite(anchors).all()
    assert mean_best_iou == pytest.approx(1)


def test_cluster_anchors_recovers_box_sizes():
    sizes = np.array([[10, 10], [20, 60], [100, 80]])
    boxes = np.repeat(sizes, 100, axis=0) * np.random.default_rng(0).uniform(0.95, 1.05, (300, 2))
    assert cluster_anchors(boxes, 3)[0] == pytest.approx(sizes, rel=0.03)


def test_crop_samples_keep_boxes_and_classes(ellipse_dataset):
    samples = CropSampleGenerator(
        ellipse_dataset, [], make_plan(ellipse_dataset), 64, {"ColorJitter": {"p": 0}}, rotate=True
    ).generate_batch(0, 0, range(60))
    assert 15 < sum(sample.has_edges for sample in samples) < 45
    for image, class_id, edges, has_edges in samples:
        assert image[32, 32].argmax() == class_id
        if has_edges:
            left, top, right, bottom = ((edges + 0.5) * 64).round().astype(int).clip(0, 64)
            is_object = (image.max(axis=2).astype(int) - image.min(axis=2) > 80)[top:bottom, left:right]
            assert is_object.mean() == pytest.approx(np.pi / 4, abs=0.12)  # an ellipse in its box


def test_training_tiles_keep_labels_and_rare_class(tmp_path):
    image, rows = Image.new("RGB", (2000, 1700)), ["image,x1,y1,x2,y2,class"]
    for left, top in np.ndindex(19, 16):
        box, is_rare = (
            (100 * left + 50, 100 * top + 50, 100 * left + 70, 100 * top + 70),
            (left, top) == (17, 14),
        )
        ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), "lime" if is_rare else "red")
        rows.append(f"a.png,{str(box)[1:-1]},{int(is_rare)}")
    dataset = sortline.read_labels(
        write_files(tmp_path, {"a.png": encode_image(image, "PNG"), "a.csv": "\n".join(rows)})
    ).dataset
    plan = make_plan(dataset)
    assert plan.sizing.get_tile_size(plan.long_side) == 768
    tiles = extract_training_tiles(dataset, plan.sizing, 768, 3)
    assert [tile.shape for tile, _ in tiles] == [(768, 768, 3)] * 3
    assert any(1 in objects.class_id for _, objects in tiles)
    for tile, objects in tiles:
        x, y = box_centers(objects.xyxy.clip(0, 768)).astype(int).T
        assert (tile[y, x].argmax(axis=1) == objects.class_id).all()


def test_plan_adds_pyramid_levels_only_when_sizes_vary():
    def make_plan_for_sizes(*sizes):
        return make_plan(
            make_dataset([Detections.from_arrays([(0, 0, size, size) for size in sizes], [0] * len(sizes))])
        )

    assert make_plan_for_sizes(80, 80, 90).strides == [8]
    assert make_plan_for_sizes(80, 80, 80, 400).strides == [8, 16, 32]
    assert make_plan_for_sizes(160, 160).long_side < make_plan_for_sizes(80, 80).long_side


@pytest.mark.integration
def test_write_demo_dataset_is_seeded_and_marks_images_as_generated(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_demo_dataset(tmp_path / name, image_count=2, seed=seed)
    first, repeated, other = (sorted(hash_files(tmp_path / name / "images").values()) for name in "abc")
    assert first == repeated != other
    assert all(record.generated for record in sortline.read_labels(tmp_path / "a").dataset.photos)
