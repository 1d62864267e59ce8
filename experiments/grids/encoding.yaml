title: One-hot against Hadamard for PRSeg-S
fills: the encoding table and the robustness figure
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  encoding: [onehot, onehot_tanh, hadamard]
evaluate: [robustness]
