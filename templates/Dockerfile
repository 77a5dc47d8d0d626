# One image for the flex template's launcher and for Dataflow's workers. build.sh builds it.
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:20261026-rc00 AS launcher

# The tag must be the Beam version in requirements/constraints.txt.
FROM apache/beam_python3.11_sdk:2.78.0
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /opt/shardwright
COPY setup.py pyproject.toml MANIFEST.in README.md LICENSE source/
COPY requirements source/requirements
COPY beam_pipeline source/beam_pipeline
COPY templates/launcher.py ./
# One more extra to install. The template of attach has train, for its backbones.
ARG EXTRA
# pip compiles the bytecode here, so that no worker has to.
RUN pip install --no-cache-dir --constraint source/requirements/constraints.txt \
    "./source[array-record,heic,s3,search${EXTRA:+,$EXTRA}]" \
    && rm -r source

# The name that this image is pushed under. The launcher gives it to the workers.
ARG IMAGE
ENV SHARDWRIGHT_IMAGE=${IMAGE}
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/shardwright/launcher.py

# Workers start here. The service starts the launcher by its path.
ENTRYPOINT ["/opt/apache/beam/boot"]
