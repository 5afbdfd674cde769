"""docs/walkthrough.md as a script: from a generated video to a running line, scheduled retraining and a rollback.

Each command must exit with code 0 and print no traceback. The simulated user calls what the App's buttons call, with
the video's generated labels as ground truth. With --work, a second run resumes after the last finished step.
"""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.request
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from sortline.browse import documents, fields
from sortline.browse.database import run_database
from sortline.data.synthetic.belt import BeltVideo
from sortline.data.synthetic.herbs import CLASSES, HEIGHT_PX, WIDTH_PX
from sortline.evaluation.matching import MATCH_IOU_THRESHOLD
from sortline.io import images
from sortline.io.files import read_json, write_bytes
from sortline.line.frames import open_frame_source
from sortline.line.sources.base import Frame
from sortline.ops.boxes import box_iou
from sortline.pipeline import paths
from sortline.registry.history import compute_file_sha256
from sortline.structures.dataset import ImageRecord
from sortline.system.processes import build_environment, commit_paths, find_executable
from sortline.system.servers import find_free_port

TIMEOUT_SECONDS = 1800
MAX_SCREENSHOT_SIZE_PX = 960
FIRST_VIDEO, SECOND_VIDEO = (600, 0), (400, 2)  # frame count and seed


def require(condition: object, description: str) -> None:
    if not condition:
        raise SystemExit(f"Check failed: {description}")


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"{description} within {TIMEOUT_SECONDS} s")
        time.sleep(1)


def is_responding(url: str) -> bool:
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
        return True
    return False


def get_ground_truth(video: BeltVideo, frame_index: int) -> ImageRecord:
    """Return the frame's labels without the impurities, which no user would label."""
    labels = video.render_frame(frame_index)[1]
    return ImageRecord("", "", WIDTH_PX, HEIGHT_PX, labels[labels.class_id < len(CLASSES)])


def find_true_class(record: ImageRecord, box: list[float]) -> str | None:
    """Return the class of the label that matches `box`, which is FiftyOne's normalized (x, y, width, height)."""
    left, top, width, height = np.multiply(box, [WIDTH_PX, HEIGHT_PX] * 2)
    ious = box_iou(np.array([[left, top, left + width, top + height]]), record.objects.xyxy)[0]
    is_matched = ious.max(initial=0) >= MATCH_IOU_THRESHOLD
    return CLASSES[record.objects.class_id[ious.argmax()]] if is_matched else None


def load_fiftyone_dataset() -> Any:
    import fiftyone as fo

    dataset = fo.load_dataset(fo.list_datasets()[0])
    dataset.reload()
    return dataset


def correct_and_approve(dataset: Any, get_record: Callable[[str], ImageRecord]) -> int:
    """Set each suggested frame's labels to those of `get_record(filepath)`. Return the number approved."""
    from sortline.browse import actions

    sample_ids, image_paths = dataset.load_saved_view("suggested frames").values(["id", "filepath"])
    labels = {
        sample_id: documents.build_detections_field(
            documents.to_detection_documents(record, record.objects, CLASSES)
        )
        for sample_id, record in zip(sample_ids, map(get_record, image_paths), strict=True)
    }
    dataset.set_values(
        documents.GROUND_TRUTH_FIELD, labels, key_field="id", validate=False, expand_schema=False
    )
    return actions.approve_samples(dataset, sample_ids)


class Walkthrough:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.directory = create_work_directory(args.work)
        self.project = self.directory / "herbs"

    def run_command(self, program: str, *args: object, in_project: bool = True) -> str:
        command = [find_executable(program), *map(str, args)]
        cwd = self.project if in_project else self.directory
        result = subprocess.run(
            command, cwd=cwd, env=build_environment(), capture_output=True, encoding="utf-8"
        )
        output = result.stdout + result.stderr
        with (self.directory / "commands.log").open("a", encoding="utf-8") as log:
            log.write(f"$ {' '.join(command)}\n{output}\n")
        require(not result.returncode and "Traceback" not in output, f"{command} succeeds:\n{output}")
        return result.stdout

    @contextmanager
    def run_server(self, *args: str) -> Iterator[str]:
        """Start `sortline` with `args`, and yield the URL of its page once that responds."""
        log_path, port = self.directory / f"{args[0]}.log", find_free_port()
        command = [find_executable("sortline"), *args, "--port", str(port)]
        environment = build_environment({"SORTLINE_SETTLE_SECONDS": "2"})
        with (
            log_path.open("wb") as log,
            subprocess.Popen(command, cwd=self.project, env=environment, stdout=log, stderr=log) as server,
        ):
            try:
                url = f"http://127.0.0.1:{port}"
                wait_until(lambda: server.poll() is not None or is_responding(url), f"{args} starts")
                require(server.poll() is None, f"{args} keeps serving; see {log_path}")
                yield url
            finally:
                server.terminate()
        require(b"Traceback" not in log_path.read_bytes(), f"{log_path} contains no traceback")

    def save_image(self, name: str, image: np.ndarray) -> None:
        resized = images.resize_to_long_side(image, min(MAX_SCREENSHOT_SIZE_PX, max(image.shape)))[0]
        write_bytes(self.args.pictures / f"{name}.jpg", images.encode_jpeg(resized, 75))

    def save_screenshot(self, name: str, url: str, height: int) -> None:
        if not self.args.pictures:
            return
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1440, "height": height})
            page.set_default_timeout(1000 * TIMEOUT_SECONDS)
            local = ("http://127.0.0.1:", "blob:", "file:")
            page.route(
                "**/*",
                lambda route: route.continue_() if route.request.url.startswith(local) else route.abort(),
            )
            page.goto(url)
            if url.startswith("http"):
                page.get_by_text("Dismiss").click()  # FiftyOne's welcome dialog
                page.locator("[data-cy=looker]").first.wait_for()
                page.wait_for_timeout(15_000)  # no event signals that the crops are drawn
            self.save_image(name, images.decode_image(page.screenshot()))

    def render_video(self, name: str, frame_count: int, seed: int) -> None:
        if not (self.directory / name).exists():
            options = ("--scene", "belt", "--photos", frame_count, "--seed", seed)
            self.run_command("sortline", "demo", name, *options, in_project=False)

    def propose_boxes(self) -> None:
        self.render_video("demo", *FIRST_VIDEO)
        self.run_command("sortline", "suggest", "demo/belt.mp4", "--output", "frames", in_project=False)

    def label_groups(self) -> None:
        from sortline.browse import actions

        if not self.project.exists():
            settings = ("--set", f"train.steps={self.args.steps[0]}", "--set", "anchors.measure=false")
            self.run_command(
                "sortline", "init", self.project, "--source", "frames", *settings, in_project=False
            )
        video = BeltVideo(*FIRST_VIDEO)

        @cache
        def get_record(image_path: str) -> ImageRecord:
            return get_ground_truth(video, int(Path(image_path).stem.rpartition("_")[2]))

        with self.run_server("browse") as url:
            self.save_screenshot("item-groups", url, 760)
            dataset = load_fiftyone_dataset()
            groups: dict[str, dict[str, str | None]] = defaultdict(dict)
            for sample in fields.load_sample_documents(dataset):
                for crop in fields.get_label_documents(sample, fields.GROUPS_FIELD):
                    class_name = find_true_class(
                        get_record(sample["filepath"]), fields.get_bounding_box(crop)
                    )
                    groups[crop["kind"]][str(crop["_id"])] = class_name
            correct_count = 0
            for class_by_id in groups.values():
                ((class_name, count),) = Counter(class_by_id.values()).most_common(1)
                actions.label_grouped_items(
                    dataset, {next(iter(class_by_id))}, class_name, apply_to_groups=True
                )
                correct_count += count
            frame_count = correct_and_approve(dataset, get_record)
        box_count = sum(map(len, groups.values()))
        print_metrics(
            frames=frame_count, proposals=box_count, groups=len(groups), right_by_group=correct_count
        )

    def train_model(self) -> None:
        self.run_command("dvc", "repro")
        metrics = read_json(self.project / paths.METRICS)
        require(
            not metrics["model_labelled"] and "item" not in metrics["classes"], "the corrections are used"
        )
        require((self.project / paths.CHAMPION).exists(), "the first model is the champion")
        self.save_screenshot("first-report", (self.project / paths.REPORT).as_uri(), 330)
        print_metrics(map50=metrics["map50"])

    def watch_video(self) -> None:
        self.render_video("shift", *SECOND_VIDEO)
        options = ("--video", "seen.mp4", "--capture", "../hard")
        stdout = self.run_command("sortline", "watch", "champion", "../shift/belt.mp4", *options)
        print_metrics(**json.loads(stdout.splitlines()[-1]))
        if self.args.pictures:
            source = open_frame_source(str(self.project / "seen.mp4"), None, 0)
            frame = next(frame for frame in source if isinstance(frame, Frame) and frame.frame_index == 232)
            self.save_image("watch", frame.image)

    def correct_hard_frames(self) -> None:
        video = BeltVideo(*SECOND_VIDEO)

        def get_record(image_path: str) -> ImageRecord:
            return get_ground_truth(video, read_json(Path(image_path).with_suffix(".json"))["info"]["frame"])

        with self.run_server("browse"):
            frame_count = correct_and_approve(load_fiftyone_dataset(), get_record)
        require(frame_count, "the captured frames are pending in browse")
        print_metrics(frames=frame_count)

    def retrain_on_schedule(self) -> None:
        params_path, log_path = self.project / paths.PARAMS, self.directory / "retrain.log"
        params = re.sub(r"\bsteps: \d+", f"steps: {self.args.steps[1]}", params_path.read_text("utf-8"))
        params_path.write_text(params, encoding="utf-8")
        commit_paths("Train for longer", [params_path.name], self.project)
        with self.run_server("retrain", "--cron", "* * * * * */20"):
            wait_until(
                lambda: re.search(rb"Flow run '.*Finished in state", log_path.read_bytes()), "the run ends"
            )
        decision = read_json(self.project / paths.PROMOTION_DECISION)
        require(decision["version"] == 2, "the scheduled run registers a model")
        print_metrics(**decision)

    def roll_back(self) -> None:
        if read_json(self.project / paths.PROMOTION_DECISION)["outcome"] != "promoted":
            self.run_command("sortline", "registry", "promote", 2)
        self.run_command("sortline", "registry", "rollback")
        first, _ = json.loads(self.run_command("sortline", "registry", "list", "--json"))
        expected = (["champion"], compute_file_sha256(self.project / paths.CHAMPION))
        require((first["aliases"], first["sha256"]) == expected, "the first model is the champion again")

    def watch_on_edge(self) -> None:
        scripts = self.args.edge.resolve() / ("Scripts" if os.name == "nt" else "bin")
        require("torch" not in self.run_command(str(scripts / "pip"), "freeze"), "--edge has no torch")
        args = ("watch", self.project / paths.CHAMPION, "shift/belt.mp4")
        stdout = self.run_command(str(scripts / "sortline"), *args, in_project=False)
        print_metrics(**json.loads(stdout.splitlines()[-1]))


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, data=False)
    parser.add_argument("--steps", type=int, nargs=2, default=(100, 200), help="of the two trainings")
    parser.add_argument("--edge", type=Path, help="an environment without torch, which runs the last model")
    parser.add_argument("--pictures", type=Path, help="write the walk-through's images here; needs Chromium")


def run_benchmark(args: Namespace) -> None:
    walkthrough = Walkthrough(args)
    steps = {
        "propose": walkthrough.propose_boxes,
        "name_the_items": walkthrough.label_groups,
        "train": walkthrough.train_model,
        "watch": walkthrough.watch_video,
        "correct_hard_frames": walkthrough.correct_hard_frames,
        "retrain": walkthrough.retrain_on_schedule,
        "roll_back": walkthrough.roll_back,
        **({"watch_on_the_edge": walkthrough.watch_on_edge} if args.edge else {}),
    }
    with run_database(walkthrough.directory / "mongodb"):
        for name, run_step in steps.items():
            marker_path = walkthrough.directory / f"{name}.done"
            if not marker_path.exists():
                start_cpu_time = sum(os.times()[:4])
                run_step()
                marker_path.touch()
                print_metrics(step=name, cpu_seconds=sum(os.times()[:4]) - start_cpu_time)
