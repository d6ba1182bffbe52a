"""The DALI graph that decodes image files."""

from typing import Any

from nvidia.dali import fn, types

from dalideg.engines.dali.runner import create_source

HARDWARE_DECODER_LOAD = 0.75


def build_decode_graph(backend: str, regions: bool = False, hardware: bool = False) -> Any:
    """Decode the source "encoded" to RGB; with `regions`, only the boxes from "starts" to "ends".

    `hardware` sends part of each batch to the GPU's hardware decoder, so pixels depend on the batch index.
    """
    options = {
        "device": "mixed" if backend == "gpu" else "cpu",
        "output_type": types.RGB,
        "jpeg_fancy_upsampling": True,  # libjpeg's chroma upsampling, which is not nvJPEG's default
        "hw_decoder_load": HARDWARE_DECODER_LOAD * hardware,
        "adjust_orientation": False,  # the caller applies it, since Pillow reads more metadata sources
    }
    if not regions:
        return fn.decoders.image(create_source("encoded"), **options)
    return fn.decoders.image_slice(
        create_source("encoded"),
        start=create_source("starts"),
        end=create_source("ends"),
        axes=[0, 1],
        **options,
    )
