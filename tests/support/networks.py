"""Small model factories for `--model`."""

import os

from torch import nn


def create_dropout_model(num_classes):
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(8, num_classes))


def create_model_without_batch_norm(num_classes):
    """Return a model whose gradient does not depend on how a batch is split."""
    features = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(32, num_classes))


def create_model_failing_on_rank_1(num_classes):
    def raise_on_rank_1(module, _):
        if module.training and os.environ["RANK"] == "1":
            raise ZeroDivisionError("simulated failure")

    model = create_dropout_model(num_classes)
    model.register_forward_pre_hook(raise_on_rank_1)
    return model


def create_model_with_too_few_outputs(num_classes):
    return create_model_without_batch_norm(num_classes - 1)


def create_color_classifier(num_classes):
    """Return a model that predicts the index of an image's brightest channel."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes, bias=False))
    nn.init.eye_(model[2].weight)
    return model


def create_shakedrop_model(num_classes):
    from dalideg.models.networks.pyramidnet import Block

    return nn.Sequential(Block(3, 3, 1, 0.5), *create_dropout_model(num_classes))


class ViewFlattenClassifier(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)
        self.linear = nn.Linear(4 * 14 * 14, num_classes)

    def forward(self, images):
        return self.linear(self.convolution(images).view(len(images), -1))
