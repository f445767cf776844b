# Laid over compose.yaml, it puts the model on NVIDIA GPUs.
services:
  headrace:
    image: headrace:cuda
    build:
      dockerfile: deploy/Dockerfile.cuda
    shm_size: 2gb # for NCCL, if the model is split
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
