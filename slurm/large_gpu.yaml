# One large GPU per run (such as an 80 GB A100 or H100), which takes the whole global batch.
time: 24h
nodes: 1
gpus_per_node: 1
gpu_type: h100    # as `sinfo -o %G` names it; some sites want a constraint or a partition instead
cpus_per_gpu: 16  # one GPU needs all the loaders that eight would share
memory_per_gpu: 64G
