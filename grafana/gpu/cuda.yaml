services:
  dealer:
    build:
      context: ${SOURCE_DIR:-../..}
      args:
        LLAMA_TAG: server-cuda
    # llama.cpp uses NCCL, for which Docker's 64 MB are too little with a tensor split and MTP.
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
