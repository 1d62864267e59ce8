# The paper's caption says ADE20K, but its values and context are Table III's SegFormer on Cityscapes.
title: SegFormer at each inference scale
fills: Table VI
base: {dataset: cityscapes, backbone: resnet50, decoder: segformer}
evaluate: [scale_0.5, scale_0.75, scale_1, scale_1.25, scale_1.5, scale_1.75]
