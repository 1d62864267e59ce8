# The Hadamard layer (arXiv 2302.10318): its tables by grid.
# docs/contributing.md explains the fields.
order: 2
figures: [hadamard_figure_2]
tables:
  hadamard:
    file: hadamard_1
    number: Hadamard Table 1
    metrics: [pixel_accuracy, miou, step_ms, params]
    classes:
      file: hadamard_2
      title: Hadamard Table 2. IoU per class for UNet and ResUNet
      rows: {backbone: [unet, resunet]}
    notes: &encodings
      - >-
        onehot ends in plain logits and is the fair baseline; onehot_tanh ends in tanh, like the authors' demo. We do not
        have the numbers of the Hadamard paper's tables, so there is no published column.
  patch_size:
    file: hadamard_3
    number: Hadamard Table 3
    metrics: [pixel_accuracy, miou]
    notes: *encodings
  encoding:
    metrics: [pixel_accuracy, miou, step_ms, params]
    notes:
      - The Hadamard layer has no parameters, but the classifier before it has one output for each bit of the code.
