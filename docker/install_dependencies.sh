#!/bin/sh
# Install the image's dependencies for CUDA major version $1, and delete their unused files in the same layer.
set -eu
python docker/requirements.py "$1" > requirements.txt
pip install --no-cache-dir -r requirements.txt

# imagecorruptions requires the OpenCV build that needs libGL. The headless build has the same module.
pip uninstall -y opencv-python
pip install --no-cache-dir --force-reinstall --no-deps opencv-python-headless

cd "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
# Static libraries and device bitcode, and two shared libraries that nothing links.
find nvidia triton -type f \( -name '*.a' -o -name 'libnvshmem_device*.bc' \
    -o -name 'libcusolverMg*' -o -name 'libnvrtc*.alt.*' \) -delete
# Triton's code generator for AMD GPUs, the libraries of its own profiler, and test programs.
rm -rf triton/backends/amd/lib triton/backends/nvidia/lib/cupti* torch/test nvidia/libnvcomp/bin
