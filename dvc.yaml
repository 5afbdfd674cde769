# `scan` always runs. It lists the source's files and each stage's code by content hash, and the other
# stages depend on those lists. Outputs marked `persist` are not deleted before their stage runs, and keep
# it out of DVC's run cache.
stages:
  scan:
    cmd: sortline stage scan
    always_changed: true
    outs:
      - work/scan: {cache: false, persist: true}
  ingest:
    cmd: sortline stage ingest
    deps: [work/scan/code/ingest, work/scan/source.json]
    params: [ingest.sixth_column, ingest.rename, ingest.ignore]
    outs: [work/ingest]
  qc:
    cmd: sortline stage qc
    deps: [work/scan/code/qc, work/scan/review.json, work/ingest]
    params: [qc]
    outs:
      - work/checked.parquet
      - reports/qc
      - datasets/second-sample.csv: {cache: false, persist: true}
  split:
    cmd: sortline stage split
    deps: [work/scan/code/split, work/scan/split-file.json, work/checked.parquet]
    params: [split]
    outs:
      - work/split.parquet
      - reports/split.json
      - datasets/splits.csv: {cache: false, persist: true}
  anchors:
    cmd: sortline stage anchors
    deps: [work/scan/code/anchors, work/scan/pretrained.json, work/split.parquet]
    params: [anchors, eed, train.model, train.switches, train.pretrained, train.steps, train.epochs, train.minutes, train.augment, export.max_loss, retrain.unlabelled]
    outs: [work/plan.json, work/frames, reports/planning.json, reports/anchors.svg]
  eed:
    cmd: sortline stage eed
    deps: [work/scan/code/eed, work/scan/backgrounds.json, work/split.parquet, work/plan.json, work/frames]
    params: [eed, train.augment]
    outs: [work/bank, work/scenes, reports/scenes.jpg]
  train:
    cmd: sortline stage train
    deps: [work/scan/code/train, work/scan/pretrained.json, work/split.parquet, work/bank, work/plan.json]
    params: [train, eed]
    outs: [work/model, reports/training.json]
  evaluate:
    cmd: sortline stage evaluate
    deps: [work/scan/code/evaluate, work/split.parquet, work/frames, work/model]
    params: [evaluate]
    outs: [work/detections.parquet, work/thresholds.json, work/scorers.json, reports/evaluation]
    metrics:
      - reports/metrics.json: {cache: false}
  export:
    cmd: sortline stage export
    deps: [work/scan/code/export, work/split.parquet, work/frames, work/model, work/thresholds.json, work/scorers.json]
    params: [export, evaluate.orderliness, evaluate.max_passed, anchors.fps]
    outs: [models/detector.onnx, models/openvino, reports/export.json]
  register:
    cmd: sortline stage register
    deps:
      - work/scan/code/register
      - work/scan/registry.json
      - work/split.parquet
      - models/detector.onnx
      - reports/qc
      - reports/training.json
      - reports/evaluation
      - reports/export.json
    params: [register, ingest.rename, evaluate, anchors.fps]
    outs:
      - reports/verdict.json: {cache: false, persist: true}
  report:
    cmd: sortline stage report
    deps:
      - work/scan/code/report
      - work/split.parquet
      - work/plan.json
      - work/frames
      - models/detector.onnx
      - work/detections.parquet
      - work/thresholds.json
      - reports/qc
      - reports/split.json
      - reports/scenes.jpg
      - reports/planning.json
      - reports/anchors.svg
      - reports/training.json
      - reports/evaluation
      - reports/export.json
      - reports/verdict.json
    outs:
      - reports/index.html: {cache: false, persist: true}  # `sortline registry` rewrites its verdict

plots:
  - Validation mAP:
      x: step
      y: {reports/training.json: [val_map50, val_map50_95]}
  - Training loss:
      x: step
      y: {reports/training.json: [class_loss, box_loss]}
  - Test AP50 by class:
      template: bar_horizontal
      x: ap50
      y: {reports/evaluation/classes.json: class}
  - Test F1 by class:
      template: bar_horizontal
      x: f1
      y: {reports/evaluation/classes.json: class}
  - Test precision against recall:
      template: scatter
      x: recall
      y: {reports/evaluation/precision-recall.json: precision}
  - Test confusion:
      template: confusion
      x: detected
      y: {reports/evaluation/confusion.json: labelled}
