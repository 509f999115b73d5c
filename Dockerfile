# One image serves the API and every worker: PyTorch's Linux wheels bring their own CUDA libraries.
FROM python:3.15-slim

# Triton compiles a small launcher for each GPU kernel.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt torch torchvision
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[s3,timm]"

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 1000 jsnorm \
    && install --directory --owner jsnorm /artifacts /state
USER jsnorm
WORKDIR /home/jsnorm
ENV JSNORM_HOME=/state
CMD ["jsnorm", "--help"]
