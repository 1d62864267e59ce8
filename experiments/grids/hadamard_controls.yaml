# While tanh is linear, the Hadamard layer is plain logits times √n. onehot_gain has that gain and no codes.
title: The Hadamard layer against fair controls
fills: the Hadamard controls' table
base: {dataset: celebamask_hq, decoder: pix2pix, backbone: unet}
vary:
  model:
    One-hot: {encoding: onehot}
    One-hot with the same gain: {encoding: onehot_gain}
    Hadamard: {encoding: hadamard}
    Hadamard without the last two terms: {encoding: hadamard, probability_mae_weight: 0, code_mae_weight: 0}
