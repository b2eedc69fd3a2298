services:
  dealer:
    build:
      context: ${SOURCE_DIR:-../..}
      args:
        LLAMA_TAG: server-rocm
    devices: [/dev/kfd, /dev/dri]
    group_add:
      - ${RENDER_GID:?set it in .env to the number that `getent group render` prints}
