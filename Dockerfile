# docker build -t caspar . && docker run --gpus all caspar demo --target cuda
# NVRTC and the CUDA runtime come as wheels, and the host supplies the driver. This base has gcc, for the CPU.
FROM python:3.12
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/caspar
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m pip install --quiet ".[cuda13]"
RUN caspar info
WORKDIR /data
ENTRYPOINT ["caspar"]
