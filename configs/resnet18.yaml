# The ResNet-50 recipe, cut down for modest hardware.
seed_everything: 0
model:
  arch: resnet18.a1_in1k
  pretrained: true
  lr: 0.025
  momentum: 0.9
  weight_decay: 5.0e-4
  warmup: 0.0
  label_smoothing: 0.1
data:
  root: data
  val_split: null
  resize: 256
  crop: 224
  flip: true
  batch_size: 64
trainer:
  max_epochs: 60
  benchmark: true
