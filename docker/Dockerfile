# From the repository's root:
#   docker build -f docker/Dockerfile --build-arg HOROVOD=--cpu  -t hvdtrain:cpu  .
#   docker build -f docker/Dockerfile --build-arg HOROVOD=--nccl -t hvdtrain:cuda .
# torch's wheels bring the CUDA libraries and the host brings the driver, so one base serves both images.
FROM python:3.11-slim-bookworm

# The compiler stays in the image: the fused kernels are built for the CPU that they run on.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 trainer \
    && install -d -o trainer /opt/hvdtrain /work

USER 1000
ARG HOROVOD=--cpu
# The index of PyTorch's CPU wheels makes the CPU image several GB smaller.
ARG TORCH_INDEX=
ENV PATH=/opt/hvdtrain/bin:$PATH PIP_NO_CACHE_DIR=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY --chown=trainer . /tmp/source
# hadolint ignore=DL3013,DL3042
RUN python -m venv /opt/hvdtrain \
    && pip install -c /tmp/source/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install -c /tmp/source/constraints.txt "/tmp/source[aselmdb,hdf5]" \
    && HVDTRAIN_CACHE=/tmp/source/cache hvdtrain install-horovod "$HOROVOD" \
    && rm -rf /tmp/source

WORKDIR /work
CMD ["hvdtrain", "doctor"]
