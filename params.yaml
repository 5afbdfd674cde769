# One section per stage; docs/parameters.md in Sortline's repository explains each setting.
# Paths are relative to this file. null means "none", or "choose from the data".
format: 2  # of this project's files; leave it as it is

scan:
  settle_seconds: 2  # a batch that changed more recently than this is still being copied

ingest:
  source: datasets/demo  # your labelled photos, read in place; sub-folders may be batches in any format
  sixth_column: auto  # of YOLO rows: auto, degrees, radians, confidence or id
  rename: {}  # rename or merge classes, as in {0: closed, husk: shell}
  ignore: []  # classes that count as background

qc:
  second_labels: null  # a folder with a second labelling of some photos
  corrections: datasets/corrections  # corrected or reconciled labels; they win over the source's
  directed_angles: false  # true when an object's head and tail differ
  reconcile_degrees: 5  # two labellers' angles further apart go on the worklist
  min_found_by_both: 0.8  # the pipeline stops below this share of objects that both labellers found,
  min_kappa: 0.6  # below this agreement on classes,
  max_angle_mean: 10  # above this mean difference in degrees,
  max_set_aside: 0.1  # or above this share of faulty photos
  keep_empty_photos: false  # true trains on every photo with no objects, even if it seems to show some

split:
  file: null  # a CSV of image,split that fixes the split
  group: null  # a regular expression; photos whose paths match it alike stay together
  val: 0.15
  test: 0.15

anchors:
  count: 9
  long_side: null  # pixels of the photo's long side at the model's input
  crop: null  # side of a training sample; the long side trains on whole photos
  backbone: null  # of sortnet's finder: plain or mobilenet
  width: 1  # the share of its channels that the finder keeps; less is faster
  grader: null  # side in pixels of the crops that sortnet's grader sees; 0 for no grader
  fps: null  # frames a second that the line needs; the plan is the most accurate that meets it on this machine
  measure: true  # false skips the planner's trials and probes

eed:
  mode: ours  # ours pastes into each training crop; paper writes the walnut paper's scenes; or none
  paste: 6  # at most this many cut-out objects go into a crop of a photo
  strangers: 1.5  # objects of random shape and texture that go into a crop, on average
  rotate: true  # false when objects always lie one way
  backgrounds: null  # a folder of photos of the empty belt
  scenes: 1800  # with mode: paper

train:
  model: sortnet  # `sortline models` lists them
  switches: {}  # a paper's additions, as in {kmeans: false, attention: cbam}
  pretrained: true  # true downloads the ImageNet backbone; or a folder that holds it; or false
  weights: null  # an Ultralytics .pt file whose matching layers start the training
  steps: null
  epochs: null  # in place of steps
  minutes: null  # a wall-clock budget; such a run does not repeat exactly
  batch: null
  optimizer: null  # muon, adamw, adam or sgd
  learning_rate: null
  schedule: linear  # linear, cosine or step
  momentum: 0.9
  weight_decay: 0.05
  mosaic: 0  # the first share of the run whose samples are made of four photos
  augment: {}  # albumentations by name, as in {GaussNoise: {p: 0.2}, VerticalFlip: {p: 0}}
  seed: 0
  device: auto  # auto, cpu, cuda or mps
  devices: 1  # GPUs, or CPU processes, on each machine
  nodes: 1  # machines

evaluate:
  reject: []  # the classes that the line throws out
  max_passed: null  # 0.01 sets the thresholds so that at most 1% of each of them passes
  max_flagged: 0.01  # the share of good items that the anomaly score may reject; null for no score
  dinov2: true  # false makes that score faster and the file 36 MB smaller, and it finds less
  uncertain_below: 0.8  # an item is uncertain when its likeliest class has a lower probability
  resamples: 1000
  orderliness:  # graded when one of the first two is set
    reference: null  # the class that strands should line up with
    direction: null  # or a fixed direction, in degrees
    limits: null  # of Excellent and Good, as in [15, 30]
    rule: axis  # or position, the tobacco paper's

export:
  opset: 17
  tolerance: 0.005  # how far the file's validation mAP may be from the trained model's
  max_loss: 0.01  # the validation mAP50-95 that INT8 or FP16 may lose; null tries neither

register:
  name: sortline  # in the MLflow registry
  approval: false  # true never promotes by itself
  min_map50: 0.1  # floors that a champion must meet on the test photos
  min_class_ap50: {}  # as in {shell: 0.9}
  min_slice_map50: 0
  max_latency_ms: null
  margin: 0.02  # what a challenger may lose, in mAP or in an error rate, and still count as no worse

retrain:
  webhook: null  # gets a POST on a promotion, a failure, or when the gate needs you
  unlabelled: null  # a folder of new photos from the line, checked for drift
