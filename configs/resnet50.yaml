# The usual recipe for FGVC-Aircraft: trained on trainval, and tested once at the end.
seed_everything: 0
model:
  arch: resnet50.tv_in1k
  pretrained: true
  lr: 0.025
  momentum: 0.9
  weight_decay: 5.0e-4
  warmup: 0.0
  label_smoothing: 0.1
  compile: true
  compile_mode: reduce-overhead
data:
  root: data
  val_split: null
  resize: 512
  crop: 448
  flip: true
  batch_size: 64
trainer:
  max_epochs: 128
  benchmark: true
