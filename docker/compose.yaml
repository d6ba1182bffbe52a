# DATA=/my/photos RUNS=/my/runs docker compose -f docker/compose.yaml up
services:
  dalideg:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        CUDA: ${CUDA:-12}
    image: dalideg
    command: train --data /data --out /runs/run --resume
    user: ${RUN_AS:-1000:1000}
    volumes:
      - ${DATA:?set DATA to your data folder}:/data:ro
      - ${RUNS:?set RUNS to a folder that RUN_AS can write}:/runs
    stop_grace_period: 1m
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
