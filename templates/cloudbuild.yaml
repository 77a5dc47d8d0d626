steps:
  - name: gcr.io/cloud-builders/docker
    args:
      - build
      - --file=templates/Dockerfile
      - --build-arg=IMAGE=${_IMAGE}
      - --build-arg=EXTRA=${_EXTRA}
      - --tag=${_IMAGE}
      - .
substitutions:
  _EXTRA: ""
images: ["${_IMAGE}"]
timeout: 1800s
# Only a project's viewers may read the default bucket of logs, and gcloud fails if it cannot.
options:
  logging: CLOUD_LOGGING_ONLY
