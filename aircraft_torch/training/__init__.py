"""The ResNet baselines, which need the extra `train`."""
