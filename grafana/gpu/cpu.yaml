services:
  dealer:
    build:
      context: ${SOURCE_DIR:-../..}
      args:
        LLAMA_TAG: server
